#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace lockstep {

// Bytes that can be read at any offset, from several threads at once.
class Storage {
 public:
  Storage() = default;
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  virtual ~Storage() = default;

  virtual int64_t size() const = 0;
  // Fills all of `out`, or throws.
  virtual void read(int64_t offset, std::span<std::byte> out) const = 0;
  // A hint that these bytes will be read soon.
  virtual void prefetch(int64_t /*offset*/, int64_t /*bytes*/) const {}

  // Up to `max_bytes`: fewer where the storage ends.
  std::string text(int64_t offset, int64_t max_bytes) const;
};

// A regular file. Anything else is refused with its path and the reason.
class InputFile final : public Storage {
 public:
  explicit InputFile(const std::string& path);
  // Takes over an open file.
  InputFile(int descriptor, std::string name);
  ~InputFile() override;

  int64_t size() const override { return size_; }
  void read(int64_t offset, std::span<std::byte> out) const override;
  void prefetch(int64_t offset, int64_t bytes) const override;

 private:
  std::string name_;
  int descriptor_;
  int64_t size_ = 0;
};

// `start` is a file's first bytes. A clone without Git LFS has pointers in place of its large
// files.
bool is_git_lfs_pointer(std::string_view start);

}  // namespace lockstep
