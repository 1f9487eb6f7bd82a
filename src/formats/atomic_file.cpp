#include "lockstep/formats/atomic_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <system_error>
#include <utility>

#include "lockstep/core/error.hpp"
#include "lockstep/formats/unused_path.hpp"

namespace lockstep {
namespace {

[[noreturn]] void fail_to(std::string_view action, const std::string& path, int error = errno) {
  fail("cannot {} {}: {}", action, path, std::generic_category().message(error));
}

// Some file systems cannot sync a folder, or a file either; nothing more can be done there.
bool synced(int descriptor) {
  return fsync(descriptor) == 0 || errno == EINVAL || errno == ENOSYS || errno == ENOTSUP;
}

void sync_folder_of(const std::string& path) {
  const std::string folder = std::filesystem::absolute(path).parent_path();
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) {
    return;  // a folder may be writable without being readable
  }
  const int error = synced(descriptor) ? 0 : errno;
  close(descriptor);
  if (error != 0) {
    fail_to("sync the folder of", path, error);
  }
}

}  // namespace

AtomicFile::AtomicFile(std::string path)
    : path_(std::move(path)), partial_path_(unused_path(path_ + ".partial")) {
  // The rename would replace a device such as /dev/null, or fail only after all the work.
  std::error_code missing;
  const auto status = std::filesystem::status(path_, missing);
  if (exists(status) && !is_regular_file(status)) {
    fail("cannot write {}: it exists and is not a regular file", path_);
  }
  descriptor_ = open(partial_path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) {
    fail_to("create", path_);
  }
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) {
    close(descriptor_);
  }
  if (!renamed_) {
    unlink(partial_path_.c_str());
  }
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written > 0) {
      bytes = bytes.subspan(written);
    } else if (written == 0 || errno != EINTR) {
      fail_to("write", path_, written == 0 ? ENOSPC : errno);
    }
  }
}

void AtomicFile::write(std::string_view text) {
  write(std::as_bytes(std::span(text)));
}

void AtomicFile::seek(int64_t offset) {
  if (lseek(descriptor_, offset, SEEK_SET) < 0) {
    fail_to("write", path_);
  }
}

void AtomicFile::commit() {
  if (!synced(descriptor_)) {
    fail_to("sync", path_);
  }
  if (close(std::exchange(descriptor_, -1)) != 0) {
    fail_to("close", path_);
  }
  if (std::rename(partial_path_.c_str(), path_.c_str()) != 0) {
    fail_to("move the finished file to", path_);
  }
  renamed_ = true;
  sync_folder_of(path_);
}

}  // namespace lockstep
