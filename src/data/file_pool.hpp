#pragma once

#include <list>
#include <map>
#include <string>

#include "data/array.hpp"

// A set may have more files than a process may keep open. So only those in recent use stay open,
// and the others are opened again when they are read.

namespace lockstep::data {

// A file's size and modification time when it was first opened.
class FileStamp {
 public:
  explicit FileStamp(std::string path);

  const std::string& path() const { return path_; }
  int64_t size() const { return size_; }
  int64_t modified() const { return modified_; }  // in nanoseconds
  // Fails, naming the file, if either differs now.
  void check_unchanged() const;

 private:
  std::string path_;
  int64_t size_ = 0;
  int64_t modified_ = 0;
};

// An LRU cache of open handles, at most one for each owner. The caller provides the locking.
template <class Handle>
class HandlePool {
 public:
  explicit HandlePool(size_t capacity) : capacity_(capacity) {}

  void set_capacity(size_t capacity) { capacity_ = capacity; }

  // Null if the owner has none. The pointer is valid until the next insert() or erase().
  const Handle* find(const void* owner) {
    const auto found = index_.find(owner);
    if (found == index_.end()) {
      return nullptr;
    }
    entries_.splice(entries_.begin(), entries_, found->second);
    return &entries_.front().second;
  }

  const Handle& insert(const void* owner, Handle handle) {
    erase(owner);
    while (entries_.size() >= capacity_) {
      erase(entries_.back().first);
    }
    entries_.emplace_front(owner, std::move(handle));
    index_[owner] = entries_.begin();
    return entries_.front().second;
  }

  void erase(const void* owner) {
    if (const auto found = index_.find(owner); found != index_.end()) {
      entries_.erase(found->second);
      index_.erase(found);
    }
  }

 private:
  using Entries = std::list<std::pair<const void*, Handle>>;  // the most recent first

  size_t capacity_;
  Entries entries_;
  std::map<const void*, typename Entries::iterator> index_;
};

// Like an InputFile. Up to 2,048 of them stay open if the process's limit allows; any more take 128
// descriptors in all.
StoragePointer open_pooled_file(const std::string& path);

}  // namespace lockstep::data
