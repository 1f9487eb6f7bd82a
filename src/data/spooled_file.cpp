#include "data/spooled_file.hpp"

#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <system_error>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::data {
namespace {

constexpr int64_t page_bytes = 1 << 20;
std::atomic<int64_t> free_pages = 512;

std::string temporary_folder() {
  const char* folder = std::getenv("TMPDIR");
  return folder != nullptr && *folder != '\0' ? folder : "/tmp";
}

[[noreturn]] void refuse_to_unpack(const std::string& origin, const std::string& reason) {
  refuse(
      "cannot unpack {} into {}: {}; set TMPDIR to a folder with room, or convert the data once "
      "with 'lockstep pack'",
      origin, temporary_folder(), reason);
}

StoragePointer gunzip(const std::string& path) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) {
    refuse("cannot open {}: {}", path, std::generic_category().message(errno));
  }
  auto spool = std::make_shared<SpooledFile>(path);
  std::vector<std::byte> chunk(1 << 17);
  int count = 0;
  while ((count = gzread(file.get(), chunk.data(), chunk.size())) > 0) {
    spool->append(std::span(chunk).first(count));
  }
  int status = Z_OK;
  gzerror(file.get(), &status);
  if (status != Z_OK) {
    refuse("{} is a {} gzip file; fetch it again", path,
           status == Z_BUF_ERROR ? "truncated" : "damaged");
  }
  return spool;
}

}  // namespace

SpooledFile::~SpooledFile() {
  free_pages += std::ssize(pages_);
}

void SpooledFile::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const auto chunk = bytes.first(std::min(bytes.size(), page_bytes - last_page_.size()));
    last_page_.insert(last_page_.end(), chunk.begin(), chunk.end());
    bytes = bytes.subspan(chunk.size());
    size_ += std::ssize(chunk);
    if (std::ssize(last_page_) < page_bytes) {
      continue;
    }
    if (!file_ && free_pages > 0) {
      --free_pages;
      pages_.push_back(last_page_);
    } else {
      spill_last_page();
    }
    last_page_.clear();
  }
}

void SpooledFile::check_room(int64_t bytes) const {
  std::error_code unknown;
  const auto available = std::filesystem::space(temporary_folder(), unknown).available;
  const int64_t needed = bytes - free_pages * page_bytes;
  if (needed > 0 && !unknown && static_cast<uintmax_t>(needed) > available) {
    refuse_to_unpack(origin_, "it needs " + bytes_text(needed));
  }
}

void SpooledFile::spill_last_page() {
  if (!file_) {
    std::string path = temporary_folder() + "/lockstep-XXXXXX";
    descriptor_ = mkstemp(path.data());
    if (descriptor_ < 0) {
      refuse_to_unpack(origin_, std::generic_category().message(errno));
    }
    unlink(path.c_str());
    file_ = std::make_unique<InputFile>(descriptor_, "the unpacked copy of " + origin_);
  }
  for (std::span<const std::byte> rest = last_page_; !rest.empty();) {
    const ssize_t written = write(descriptor_, rest.data(), rest.size());
    if (written < 0 && errno != EINTR) {
      refuse_to_unpack(origin_, std::generic_category().message(errno));
    }
    rest = rest.subspan(std::max<ssize_t>(written, 0));
  }
}

void SpooledFile::read(int64_t offset, std::span<std::byte> out) const {
  if (offset < 0 || std::ssize(out) > size_ - offset) {
    fail("a read passes the end of the unpacked copy of {}", origin_);
  }
  while (!out.empty()) {
    const int64_t page = offset / page_bytes;
    const int64_t within = offset % page_bytes;
    const auto chunk = out.first(std::min(std::ssize(out), page_bytes - within));
    if (page < std::ssize(pages_)) {
      std::memcpy(chunk.data(), &pages_[page][within], chunk.size());
    } else if (page < size_ / page_bytes) {
      file_->read(offset - std::ssize(pages_) * page_bytes, chunk);
    } else {
      std::memcpy(chunk.data(), &last_page_[within], chunk.size());
    }
    offset += std::ssize(chunk);
    out = out.subspan(chunk.size());
  }
}

StoragePointer open_storage(const std::string& path) {
  auto file = std::make_shared<InputFile>(path);
  return file->text(0, 3) == "\x1F\x8B\x08" ? gunzip(path) : file;
}

}  // namespace lockstep::data
