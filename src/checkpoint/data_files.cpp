#include "lockstep/checkpoint/data_files.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>
#include <thread>
#include <utility>

#include "lockstep/core/error.hpp"
#include "lockstep/core/hash.hpp"
#include "lockstep/core/shape.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/input_file.hpp"

namespace lockstep {
namespace {

using namespace std::chrono_literals;
using FileGroups = std::vector<FilesDigest::Group>;

// The digests stored in checkpoints depend on these two.
constexpr int64_t max_file_groups = 256;
constexpr int64_t hashed_chunk_bytes = 16 << 20;

uint64_t first_word(const Hasher& hasher) {
  return std::stoull(hasher.hex().substr(0, 16), nullptr, 16);
}

uint64_t hash_of_numbers(std::initializer_list<uint64_t> numbers) {
  Hasher hasher;
  hasher.add_bytes(std::as_bytes(std::span(numbers.begin(), numbers.size())));
  return first_word(hasher);
}

// Calls work(i) for each i below `count`. Several threads hide a file server's latency, while this
// one answers the other ranks, so the work may outlast the hang timeout.
void for_each_on_disk(World& world, int64_t count, const std::function<void(int64_t)>& work) {
  constexpr int64_t max_threads = 4;
  std::atomic<int64_t> next = 0;
  std::vector<std::future<void>> threads(std::min(count, max_threads));
  for (std::future<void>& thread : threads) {
    thread = std::async(std::launch::async, [&] {
      try {
        for (int64_t i = next++; i < count; i = next++) {
          work(i);
        }
      } catch (...) {
        next = count;  // stops the other threads
        throw;
      }
    });
  }
  for (std::future<void>& thread : threads) {
    world.wait_for_disk([&] { return thread.wait_for(0s) == std::future_status::ready; },
                        [&] { return next.load(); }, "the data's files");
    thread.get();
  }
}

uint64_t hash_of_chunk(const std::string& path, int64_t file_index, int64_t offset) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    refuse("cannot open {}: {}", path, std::strerror(errno));
  }
  const InputFile file(descriptor, path);
  // A write through a memory map, as by numpy.memmap, sets the file's times only if the page is
  // clean. This cleans the pages.
  sync_file_range(descriptor, offset, hashed_chunk_bytes,
                  SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE);
  constexpr int64_t buffer_bytes = 1 << 20;
  Hasher hasher;
  hasher.add_number(file_index);
  hasher.add_number(offset);
  const int64_t end = std::min(offset + hashed_chunk_bytes, file.size());
  for (int64_t at = offset; at < end; at += buffer_bytes) {
    hasher.add_text(file.text(at, buffer_bytes));
  }
  return first_word(hasher);
}

bool has_same_bytes(const FilesDigest::Group& a, const FilesDigest::Group& b) {
  return a.hash == b.hash && a.weighted_hash == b.weighted_hash;
}

// Adds up the parts of the ranks that read the copy `stamp`. Both lists are by rank.
FileGroups groups_of_copy(const std::string& stamp, const std::vector<std::string>& stamps,
                          const std::vector<std::string>& parts) {
  FileGroups sum;
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    if (stamps[rank] != stamp) {
      continue;
    }
    sum.resize(parts[rank].size() / sizeof(FilesDigest::Group));
    for (size_t i = 0; i < sum.size(); ++i) {
      FilesDigest::Group part;
      std::memcpy(&part, &parts[rank][i * sizeof part], sizeof part);
      sum[i] = {part.stamp, sum[i].hash + part.hash, sum[i].weighted_hash + part.weighted_hash};
    }
  }
  return sum;
}

}  // namespace

DataFiles::Status DataFiles::status_of(const std::string& path) {
  struct statx found = {};
  // Without the flag, NFS answers from a cache that may be a minute old.
  if (statx(AT_FDCWD, path.c_str(), AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &found) != 0) {
    return {};
  }
  const auto time = [](const statx_timestamp& stamp) {
    return std::chrono::seconds(stamp.tv_sec) + std::chrono::nanoseconds(stamp.tv_nsec);
  };
  return {hash_of_numbers({found.stx_size, found.stx_ino,
                           static_cast<uint64_t>(time(found.stx_mtime).count()),
                           static_cast<uint64_t>(time(found.stx_ctime).count())}),
          static_cast<int64_t>(found.stx_size), time(found.stx_ctime)};
}

DataFiles::DataFiles(World& world, std::vector<std::string> paths)
    : paths_(std::move(paths)), statuses_(paths_.size()) {
  digest_.files = std::ssize(paths_);
  for_each_on_disk(world, digest_.files, [&](int64_t i) { statuses_[i] = status_of(paths_[i]); });
  digest_.groups.resize(ceil_div(digest_.files, group_size()));
  for (size_t i = 0; i < paths_.size(); ++i) {
    digest_.groups[i / group_size()].stamp += hash_of_numbers({i, statuses_[i].stamp});
  }
}

int64_t DataFiles::group_size() const {
  return std::max<int64_t>(ceil_div(digest_.files, max_file_groups), 1);
}

bool DataFiles::wait_if_written_since(std::chrono::system_clock::time_point time) const {
  auto wait = 0ms;
  for (const Status& status : statuses_) {
    // Linux ticks at least every 10 ms. Lustre and FAT keep only whole seconds, or every second
    // one.
    const std::chrono::milliseconds tick = status.changed % 1s == 0s ? 2020ms : 20ms;
    if (status.changed + tick >= time.time_since_epoch()) {
      wait = std::max(wait, tick);
    }
  }
  std::this_thread::sleep_for(wait);
  return wait > 0ms;
}

// This rank's part of the hashes of the groups that are not known.
FileGroups DataFiles::hash_share(World& world, const std::vector<bool>& is_known) const {
  struct Chunk {
    int64_t file;
    int64_t offset;
    uint64_t hash = 0;
  };
  std::vector<Chunk> chunks;
  int64_t turn = 0;
  for (int64_t file = 0; file < digest_.files; ++file) {
    // An empty or missing file has one chunk too.
    const int64_t end =
        is_known[file / group_size()] ? 0 : std::max<int64_t>(statuses_[file].bytes, 1);
    for (int64_t offset = 0; offset < end; offset += hashed_chunk_bytes) {
      if (turn++ % readers_ == reader_) {
        chunks.push_back({file, offset});
      }
    }
  }
  for_each_on_disk(world, std::ssize(chunks), [&](int64_t i) {
    chunks[i].hash = hash_of_chunk(paths_[chunks[i].file], chunks[i].file, chunks[i].offset);
  });
  FileGroups groups = digest_.groups;
  for (const Chunk& chunk : chunks) {
    FilesDigest::Group& group = groups[chunk.file / group_size()];
    group.hash += chunk.hash;
    group.weighted_hash += chunk.hash * (chunk.file % group_size() + 1);
  }
  return groups;
}

void DataFiles::hash(World& world, const FilesDigest& known) {
  uint64_t total_stamp = 0;
  for (const FilesDigest::Group& group : digest_.groups) {
    total_stamp += group.stamp;
  }
  const std::vector<std::string> stamps = world.gather(std::to_string(total_stamp));
  const std::string& own = stamps[world.rank()];
  readers_ = std::ranges::count(stamps, own);
  reader_ = std::count(stamps.begin(), stamps.begin() + world.rank(), own);

  std::vector<bool> is_known(digest_.groups.size());
  if (known.files == digest_.files && known.groups.size() == is_known.size()) {
    const bool is_known_copy = std::ranges::count(known.copies, total_stamp) > 0;
    for (size_t i = 0; i < is_known.size(); ++i) {
      is_known[i] = is_known_copy || known.groups[i].stamp == digest_.groups[i].stamp;
    }
  }
  FileGroups part;
  world.together([&] { part = hash_share(world, is_known); });
  for (size_t i = 0; i < part.size(); ++i) {
    if (is_known[i] && reader_ == 0) {
      part[i] = {part[i].stamp, known.groups[i].hash, known.groups[i].weighted_hash};
    }
  }

  const std::vector<std::string> parts = world.gather(
      {reinterpret_cast<const char*>(part.data()), part.size() * sizeof(FilesDigest::Group)});
  digest_.groups = groups_of_copy(own, stamps, parts);
  root_digest_ = {digest_.files, groups_of_copy(stamps[0], stamps, parts)};
  world.broadcast(std::as_writable_bytes(std::span(&root_digest_.files, 1)));
  std::vector<std::string> others = stamps;
  std::erase(others, own);
  std::ranges::sort(others);
  others.erase(std::unique(others.begin(), others.end()), others.end());
  for (const std::string& other : others) {
    if (std::ranges::equal(groups_of_copy(other, stamps, parts), digest_.groups, has_same_bytes)) {
      digest_.copies.push_back(std::stoull(other));
    }
  }
}

std::string DataFiles::newest_among(int64_t first, int64_t end) const {
  const auto newest = std::ranges::max_element(statuses_.begin() + first, statuses_.begin() + end,
                                               {}, &Status::changed);
  return paths_[newest - statuses_.begin()];
}

std::string DataFiles::difference_from(const FilesDigest& other) const {
  if (other.files != digest_.files || other.groups.size() != digest_.groups.size()) {
    return fmt::format(
        "{} in place of {}{}", counted(digest_.files, "file"), count_text(other.files),
        paths_.empty() ? "" : ", the newest being " + newest_among(0, digest_.files));
  }
  constexpr size_t max_names = 3;
  std::vector<std::string> names;
  for (int64_t i = 0; i < std::ssize(other.groups) && names.size() <= max_names; ++i) {
    const FilesDigest::Group& now = digest_.groups[i];
    const FilesDigest::Group& before = other.groups[i];
    if (has_same_bytes(now, before)) {
      continue;
    }
    // If one file has changed, the ratio of the two differences is its position, as in RAID 6.
    const int64_t first = i * group_size();
    const int64_t end = std::min(first + group_size(), digest_.files);
    int64_t file = first;
    while (file < end && (now.hash - before.hash) * (file - first + 1) !=
                             now.weighted_hash - before.weighted_hash) {
      ++file;
    }
    names.push_back(file < end
                        ? paths_[file]
                        : fmt::format("several files from {} to {}, the newest being {}",
                                      paths_[first], paths_[end - 1], newest_among(first, end)));
  }
  if (names.size() > max_names) {
    names.back() = "more";
  }
  return names.empty() ? "" : "other bytes in " + join(names, " and ");
}

std::string DataFiles::touched_file(World& world) const {
  if (paths_.empty()) {
    return "";
  }
  const Range share = even_range(digest_.files, readers_, reader_);
  std::atomic<int64_t> touched = -1;
  for_each_on_disk(world, share.count, [&](int64_t i) {
    const int64_t file = share.first + i;
    if (touched < 0 && status_of(paths_[file]).stamp != statuses_[file].stamp) {
      touched = file;
    }
  });
  return std::ranges::max(world.gather(touched < 0 ? "" : paths_[touched]));
}

}  // namespace lockstep
