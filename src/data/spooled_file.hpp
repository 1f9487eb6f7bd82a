#pragma once

#include <memory>
#include <string>
#include <vector>

#include "data/array.hpp"

namespace lockstep::data {

class SpillFile;

// Random access to data that can only be decoded sequentially, like Python's SpooledTemporaryFile.
// All instances in a process share 512 MiB of memory, or 32 MiB once they are many, and then
// spill to one unlinked file in TMPDIR.
class SpooledFile final : public Storage {
 public:
  explicit SpooledFile(std::string origin);
  ~SpooledFile() override;

  // Must not be called while another thread reads.
  void append(std::span<const std::byte> bytes);
  // Ends the appending. Without it, up to 1 MiB stays in memory beyond the shared budget.
  void finish();
  // Refuses at once if TMPDIR is too small for this many bytes.
  void check_room(int64_t bytes) const;
  // That all instances have stored.
  static int64_t pages_so_far();

  int64_t size() const override { return size_; }
  void read(int64_t offset, std::span<std::byte> out) const override;

 private:
  struct Page {
    std::vector<std::byte> bytes;  // empty if the page is spilled
    int64_t spill_offset = 0;
  };

  void store_last_page();

  std::string origin_;
  int64_t size_ = 0;
  // The content is pages_, and then last_page_.
  std::vector<Page> pages_;
  std::vector<std::byte> last_page_;
  std::shared_ptr<SpillFile> spill_;
};

// A file's content, decompressed if it is gzip. A SharedWork keeps that, unless only this rank
// will read it.
StoragePointer open_storage(const std::string& path, bool is_for_all_ranks = true);

}  // namespace lockstep::data
