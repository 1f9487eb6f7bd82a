#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/comm/world.hpp"

// Detects a change to any byte of a dataset's files. Like git, it hashes a file again only if its
// stamp has changed: a hash of the size, the inode, the modification time and the change time.

namespace lockstep {

// What a checkpoint keeps of the files. Member names are keys in the file.
struct FilesDigest {
  // Consecutive files. The numbers are sums modulo 2^64, so ranks may add their parts in any order.
  struct Group {
    uint64_t stamp = 0;
    uint64_t hash = 0;
    uint64_t weighted_hash = 0;  // each file's hash times its position, from 1, in the group
    bool operator==(const Group&) const = default;
  };

  int64_t files = 0;
  std::vector<Group> groups;     // at most 256
  std::vector<uint64_t> copies;  // the total stamps of other nodes' copies with the same bytes
  bool operator==(const FilesDigest&) const = default;
};

class DataFiles {
 public:
  DataFiles() = default;
  // Takes the stamps. Not collective.
  DataFiles(World& world, std::vector<std::string> paths);

  const std::vector<std::string>& paths() const { return paths_; }

  // File times advance in ticks, and a second write within a tick leaves the stamp as it was. If a
  // file was written after `time` or in its tick, this waits for one tick and returns true.
  bool wait_if_written_since(std::chrono::system_clock::time_point time) const;

  // Hashes the groups whose stamps are not in `known`. Ranks with equal stamps read the same copy
  // of the data, and share the work. Collective; the functions below need it.
  void hash(World& world, const FilesDigest& known);
  const FilesDigest& digest() const { return digest_; }  // of this rank's copy

  // Names the files whose bytes differ from those of `other`; empty if none do.
  std::string difference_from(const FilesDigest& other) const;
  std::string difference_from_rank_0() const { return difference_from(root_digest_); }

  // A file whose stamp has changed on any rank; empty if there is none. Collective.
  std::string touched_file(World& world) const;

 private:
  struct Status {
    uint64_t stamp = 0;  // 0 for a missing file
    int64_t bytes = 0;
    std::chrono::nanoseconds changed{};
  };

  static Status status_of(const std::string& path);
  int64_t group_size() const;
  std::vector<FilesDigest::Group> hash_share(World& world, const std::vector<bool>& is_known) const;
  std::string newest_among(int64_t first, int64_t end) const;

  std::vector<std::string> paths_;
  std::vector<Status> statuses_;
  FilesDigest digest_;
  FilesDigest root_digest_;
  int64_t readers_ = 1;  // the ranks that read this copy
  int64_t reader_ = 0;   // this rank's index among them
};

}  // namespace lockstep
