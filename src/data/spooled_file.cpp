#include "data/spooled_file.hpp"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <mutex>
#include <system_error>

#include "data/file_pool.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/data/once.hpp"

namespace lockstep::data {
namespace {

constexpr int64_t page_bytes = 1 << 20;
std::atomic<int64_t> spool_count = 0;
std::atomic<int64_t> spooled_memory = 0;
std::atomic<int64_t> stored_pages = 0;

int64_t free_spool_memory() {
  return (spool_count <= 32 ? 512 : 32) * page_bytes - spooled_memory;
}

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
  spool->finish();
  return spool;
}

}  // namespace

class SpillFile {
 public:
  // The process has one, for as long as a SpooledFile uses it.
  static std::shared_ptr<SpillFile> shared(const std::string& origin) {
    static std::mutex mutex;
    static std::weak_ptr<SpillFile> current;
    const std::lock_guard lock(mutex);
    std::shared_ptr<SpillFile> file = current.lock();
    if (!file) {
      current = file = std::make_shared<SpillFile>(origin);
    }
    return file;
  }

  explicit SpillFile(const std::string& origin)
      : descriptor_(create(origin)), file_(descriptor_, "the unpacked copy of the data") {}

  // Returns the offset.
  int64_t append(std::span<const std::byte> bytes, const std::string& origin) {
    const int64_t offset = end_.fetch_add(std::ssize(bytes));
    for (int64_t done = 0; done < std::ssize(bytes);) {
      const ssize_t written = pwrite(descriptor_, &bytes[done], bytes.size() - done, offset + done);
      if (written < 0 && errno != EINTR) {
        refuse_to_unpack(origin, std::generic_category().message(errno));
      }
      done += std::max<ssize_t>(written, 0);
    }
    return offset;
  }

  void read(int64_t offset, std::span<std::byte> out) const { file_.read(offset, out); }

  // Frees the disk space, where the file system can.
  void discard(int64_t offset, int64_t bytes) const {
    fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
  }

 private:
  static int create(const std::string& origin) {
    std::string path = temporary_folder() + "/lockstep-XXXXXX";
    const int descriptor = mkostemp(path.data(), O_CLOEXEC);
    if (descriptor < 0) {
      refuse_to_unpack(origin, std::generic_category().message(errno));
    }
    unlink(path.c_str());
    return descriptor;
  }

  int descriptor_;  // owned by file_
  InputFile file_;
  std::atomic<int64_t> end_ = 0;
};

SpooledFile::SpooledFile(std::string origin) : origin_(std::move(origin)) {
  ++spool_count;
}

SpooledFile::~SpooledFile() {
  --spool_count;
  for (int64_t index = 0; index < std::ssize(pages_); ++index) {
    spooled_memory -= std::ssize(pages_[index].bytes);
    if (pages_[index].bytes.empty()) {
      spill_->discard(pages_[index].spill_offset, std::min(page_bytes, size_ - index * page_bytes));
    }
  }
}

void SpooledFile::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const auto chunk = bytes.first(std::min(bytes.size(), page_bytes - last_page_.size()));
    last_page_.insert(last_page_.end(), chunk.begin(), chunk.end());
    bytes = bytes.subspan(chunk.size());
    size_ += std::ssize(chunk);
    if (std::ssize(last_page_) == page_bytes) {
      store_last_page();
    }
  }
}

void SpooledFile::finish() {
  if (!last_page_.empty()) {
    store_last_page();
  }
  last_page_.shrink_to_fit();
}

void SpooledFile::check_room(int64_t bytes) const {
  std::error_code unknown;
  const auto available = std::filesystem::space(temporary_folder(), unknown).available;
  const int64_t needed = bytes - std::max<int64_t>(free_spool_memory(), 0);
  if (needed > 0 && !unknown && static_cast<uintmax_t>(needed) > available) {
    refuse_to_unpack(origin_, "it needs " + bytes_text(needed));
  }
}

int64_t SpooledFile::pages_so_far() {
  return stored_pages;
}

void SpooledFile::store_last_page() {
  ++stored_pages;
  if (std::ssize(last_page_) <= free_spool_memory()) {
    spooled_memory += std::ssize(last_page_);
    pages_.push_back({last_page_});
  } else {
    spill_ = SpillFile::shared(origin_);
    pages_.push_back({{}, spill_->append(last_page_, origin_)});
  }
  last_page_.clear();
}

void SpooledFile::read(int64_t offset, std::span<std::byte> out) const {
  if (offset < 0 || std::ssize(out) > size_ - offset) {
    fail("a read passes the end of the unpacked copy of {}", origin_);
  }
  while (!out.empty()) {
    const int64_t page = offset / page_bytes;
    const int64_t within = offset % page_bytes;
    const auto chunk = out.first(std::min(std::ssize(out), page_bytes - within));
    if (page == std::ssize(pages_)) {
      std::memcpy(chunk.data(), &last_page_[within], chunk.size());
    } else if (pages_[page].bytes.empty()) {
      spill_->read(pages_[page].spill_offset + within, chunk);
    } else {
      std::memcpy(chunk.data(), &pages_[page].bytes[within], chunk.size());
    }
    offset += std::ssize(chunk);
    out = out.subspan(chunk.size());
  }
}

StoragePointer open_storage(const std::string& path, bool is_for_all_ranks) {
  StoragePointer file = open_pooled_file(path);
  if (file->text(0, 3) != "\x1F\x8B\x08") {
    return file;
  }
  return is_for_all_ranks ? file_once("gunzip", {path}, [&] { return gunzip(path); })
                          : gunzip(path);
}

}  // namespace lockstep::data
