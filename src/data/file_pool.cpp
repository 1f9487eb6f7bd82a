#include "data/file_pool.hpp"

#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <mutex>
#include <system_error>

#include "lockstep/core/error.hpp"

namespace lockstep::data {
namespace {

using FilePointer = std::shared_ptr<const InputFile>;

// The first few files stay open for good, so that reading a small set takes no lock.
std::atomic<int> free_pins = 32;
std::mutex file_pool_mutex;
constexpr size_t small_pool = 96;
HandlePool<FilePointer> file_pool(small_pool);
size_t pooled_files = 0;  // open or not

// Shuffled reads gain little from a pool that holds only some of the files, so it holds all or few.
// A quarter of the descriptors, and at least 256, are left to MPI and the run's own files.
size_t pool_capacity() {
  static const size_t most = [] {
    rlimit limit = {};
    getrlimit(RLIMIT_NOFILE, &limit);
    const rlim_t reserved = std::max<rlim_t>(limit.rlim_cur / 4, 256);
    return std::min<rlim_t>(limit.rlim_cur - std::min(reserved, limit.rlim_cur), 2048);
  }();
  return pooled_files <= most ? std::max(pooled_files, small_pool) : small_pool;
}

int64_t modification_time(const struct stat& status) {
  return static_cast<int64_t>(static_cast<uint64_t>(status.st_mtim.tv_sec) * 1'000'000'000 +
                              status.st_mtim.tv_nsec);
}

class PooledFile final : public Storage {
 public:
  explicit PooledFile(const std::string& path) : stamp_(path) {
    auto file = std::make_shared<const InputFile>(path);
    if (free_pins.fetch_sub(1) > 0) {
      pinned_ = std::move(file);
      return;
    }
    ++free_pins;
    const std::lock_guard lock(file_pool_mutex);
    ++pooled_files;
    file_pool.insert(this, std::move(file));
  }

  ~PooledFile() override {
    if (pinned_) {
      ++free_pins;
      return;
    }
    const std::lock_guard lock(file_pool_mutex);
    --pooled_files;
    file_pool.erase(this);
  }

  int64_t size() const override { return stamp_.size(); }

  void read(int64_t offset, std::span<std::byte> out) const override {
    pinned_ ? pinned_->read(offset, out) : from_pool()->read(offset, out);
  }

  void prefetch(int64_t offset, int64_t bytes) const override {
    pinned_ ? pinned_->prefetch(offset, bytes) : from_pool()->prefetch(offset, bytes);
  }

 private:
  // The result stays open for its caller, even if another thread evicts it from the pool.
  FilePointer from_pool() const {
    std::unique_lock lock(file_pool_mutex);
    if (const FilePointer* file = file_pool.find(this)) {
      return *file;
    }
    lock.unlock();  // opening is slow on a network file system
    stamp_.check_unchanged();
    auto file = std::make_shared<const InputFile>(stamp_.path());
    lock.lock();
    file_pool.set_capacity(pool_capacity());
    return file_pool.insert(this, std::move(file));
  }

  FileStamp stamp_;
  FilePointer pinned_;
};

}  // namespace

FileStamp::FileStamp(std::string path) : path_(std::move(path)) {
  struct stat status = {};
  if (stat(path_.c_str(), &status) != 0) {
    refuse("cannot open {}: {}", path_, std::generic_category().message(errno));
  }
  size_ = status.st_size;
  modified_ = modification_time(status);
}

void FileStamp::check_unchanged() const {
  struct stat status = {};
  if (stat(path_.c_str(), &status) != 0) {
    fail("cannot open {} again: {}", path_, std::generic_category().message(errno));
  }
  if (status.st_size != size_ || modification_time(status) != modified_) {
    fail("{} was changed while in use: its size or modification time differs", path_);
  }
}

StoragePointer open_pooled_file(const std::string& path) {
  return std::make_shared<PooledFile>(path);
}

}  // namespace lockstep::data
