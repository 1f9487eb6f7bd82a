#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace lockstep {

// A file that appears under its name only when it is complete and on the disk. Until commit() it
// is PATH.partial (with a number, if that name is taken), which the destructor removes. Every
// failure throws, naming the path and errno.
class AtomicFile {
 public:
  explicit AtomicFile(std::string path);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text);
  // The next write goes there.
  void seek(int64_t offset);
  // Syncs, closes, renames, and syncs the folder.
  void commit();

  // For a library that has to open the file by itself.
  const std::string& partial_path() const { return partial_path_; }

 private:
  std::string path_;
  std::string partial_path_;
  int descriptor_ = -1;
  bool renamed_ = false;
};

// Called after each few MiB of a long write, to tell a slow disk from a hung one.
using WriteProgress = std::function<void()>;

}  // namespace lockstep
