#include "lockstep/report/logs.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "lockstep/core/error.hpp"

namespace lockstep {

LogFile::LogFile(std::string path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) {
    fail("cannot write {}: {}", path_, std::strerror(errno));
  }
}

LogFile::~LogFile() {
  close(descriptor_);
}

void LogFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) {
      fail("cannot write {}: {}. Mend that, and run the same command again to resume", path_,
           std::strerror(errno));
    }
    bytes.remove_prefix(written < 0 ? 0 : written);
  }
}

}  // namespace lockstep
