#include "lockstep/formats/input_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "lockstep/core/error.hpp"

namespace lockstep {
namespace {

int open_for_reading(const std::string& path) {
  // Without O_NONBLOCK, a named pipe would wait here for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    const int error = errno;
    refuse("cannot open {}: {}{}", path, std::generic_category().message(error),
           error == EMFILE ? "; raise the limit with 'ulimit -n'" : "");
  }
  return descriptor;
}

}  // namespace

std::string Storage::text(int64_t offset, int64_t max_bytes) const {
  std::string bytes(std::clamp<int64_t>(size() - offset, 0, max_bytes), '\0');
  if (!bytes.empty()) {
    read(offset, std::as_writable_bytes(std::span(bytes)));
  }
  return bytes;
}

InputFile::InputFile(const std::string& path) : InputFile(open_for_reading(path), path) {}

InputFile::InputFile(int descriptor, std::string name)
    : name_(std::move(name)), descriptor_(descriptor) {
  struct stat status = {};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    refuse("{} is {}, but a regular file is needed", name_,
           S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device");
  }
  size_ = status.st_size;
}

InputFile::~InputFile() {
  close(descriptor_);
}

void InputFile::prefetch(int64_t offset, int64_t bytes) const {
  posix_fadvise(descriptor_, offset, bytes, POSIX_FADV_WILLNEED);
}

void InputFile::read(int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(descriptor_, out.data(), out.size(), offset);
    if (count > 0) {
      out = out.subspan(count);
      offset += count;
    } else if (count == 0) {
      fail("{} ends before byte {}: it was changed while in use", name_, offset + 1);
    } else if (errno != EINTR) {
      fail("cannot read {}: {}", name_, std::generic_category().message(errno));
    }
  }
}

bool is_git_lfs_pointer(std::string_view start) {
  return start.starts_with("version https://git-lfs");
}

}  // namespace lockstep
