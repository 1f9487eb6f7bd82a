#pragma once

#include <memory>
#include <string>
#include <vector>

#include "data/array.hpp"

namespace lockstep::data {

// Random access to data that can only be decoded sequentially, like Python's SpooledTemporaryFile.
// All instances in a process share 512 MiB of memory, and then spill to unlinked files in TMPDIR.
class SpooledFile final : public Storage {
 public:
  explicit SpooledFile(std::string origin) : origin_(std::move(origin)) {}
  ~SpooledFile() override;

  // Must not be called while another thread reads.
  void append(std::span<const std::byte> bytes);
  // Refuses at once if TMPDIR is too small for this many bytes.
  void check_room(int64_t bytes) const;

  int64_t size() const override { return size_; }
  void read(int64_t offset, std::span<std::byte> out) const override;

 private:
  void spill_last_page();

  std::string origin_;
  int64_t size_ = 0;
  // The content is pages_, then file_, then last_page_.
  std::vector<std::vector<std::byte>> pages_;
  std::unique_ptr<InputFile> file_;
  int descriptor_ = -1;  // owned by file_
  std::vector<std::byte> last_page_;
};

// A file's content, decompressed if it is gzip.
StoragePointer open_storage(const std::string& path);

}  // namespace lockstep::data
