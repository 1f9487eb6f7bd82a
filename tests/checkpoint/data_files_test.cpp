#include "lockstep/checkpoint/data_files.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <boost/test/unit_test.hpp>
#include <filesystem>

#include "lockstep/core/random.hpp"
#include "support/files.hpp"
#include "support/helpers.hpp"

using namespace lockstep;
using namespace lockstep::test;

namespace {

struct FilesOnDisk {
  World world;
  Scratch scratch;
  std::vector<std::string> paths;

  void write_files(int count) {
    for (int i = 0; i < count; ++i) {
      paths.push_back(write_file(scratch.path(fmt::format("{}.bin", i)), fmt::format("n{:9}", i)));
    }
  }

  DataFiles hashed(const FilesDigest& known = {}) {
    DataFiles files(world, paths);
    files.wait_if_written_since(std::chrono::system_clock::now());
    files.hash(world, known);
    return files;
  }
};

// Leaves the size and the modification time as they were.
void flip_byte_of(const std::string& path, int64_t at) {
  const auto time = std::filesystem::last_write_time(path);
  std::fstream file(path);
  const int byte = file.seekg(at).get();
  file.seekp(at).put(static_cast<char>(~byte)).flush();
  std::filesystem::last_write_time(path, time);
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(data_files, FilesOnDisk)

BOOST_AUTO_TEST_CASE(any_changed_byte_among_many_files_names_its_file) {
  write_files(1100);
  DataFiles before = hashed();
  BOOST_CHECK_LE(before.digest().groups.size(), 256);
  RandomSequence random(3, 0);
  for (int round = 0; round < 8; ++round) {
    BOOST_CHECK_EQUAL(before.touched_file(world), "");
    const std::string& path = paths[random.below(1100)];
    flip_byte_of(path, random.below(10));
    BOOST_CHECK_EQUAL(before.touched_file(world), path);
    const DataFiles after = hashed(before.digest());
    BOOST_CHECK_EQUAL(after.difference_from(before.digest()), "other bytes in " + path);
    before = after;
  }
  BOOST_CHECK(hashed().digest() == before.digest());
}

BOOST_AUTO_TEST_CASE(the_bytes_at_the_edges_of_chunks_count) {
  constexpr int64_t chunk = 16 << 20;
  write_files(1);
  std::filesystem::resize_file(paths[0], chunk + 2);
  for (const int64_t at : {int64_t{0}, chunk - 1, chunk, chunk + 1}) {
    const FilesDigest before = hashed().digest();
    flip_byte_of(paths[0], at);
    CHECK_CONTAINS(hashed(before).difference_from(before), paths[0]);
  }
}

BOOST_AUTO_TEST_CASE(only_files_with_a_new_stamp_are_read_again) {
  write_files(2);
  const FilesDigest real = hashed().digest();
  FilesDigest forged = real;
  ++forged.groups[0].hash;
  ++forged.groups[1].hash;
  write_file(paths[1], read_file(paths[1]));
  const FilesDigest found = hashed(forged).digest();
  BOOST_CHECK_EQUAL(found.groups[0].hash, forged.groups[0].hash);
  BOOST_CHECK_EQUAL(found.groups[1].hash, real.groups[1].hash);
}

BOOST_AUTO_TEST_CASE(swapped_added_and_removed_files_are_changes) {
  write_files(600);
  const DataFiles before = hashed();
  std::swap(paths[0], paths[1]);
  CHECK_CONTAINS(hashed(before.digest()).difference_from(before.digest()), "several files from");
  paths.push_back(write_file(scratch.path("late.bin"), "x"));
  CHECK_CONTAINS(hashed(before.digest()).difference_from(before.digest()),
                 "601 files in place of 600, the newest being " + paths.back());
  std::filesystem::remove(paths[7]);
  BOOST_CHECK_EQUAL(before.touched_file(world), paths[7]);
}

BOOST_AUTO_TEST_CASE(a_file_is_new_until_the_clock_of_file_times_has_ticked) {
  const auto start = std::chrono::system_clock::now();
  write_files(1);
  const DataFiles files(world, paths);
  BOOST_CHECK(files.wait_if_written_since(start));
  BOOST_CHECK(!files.wait_if_written_since(std::chrono::system_clock::now()));
}

BOOST_AUTO_TEST_CASE(a_write_through_a_memory_map_is_noticed) {
  write_files(1);
  const DataFiles before = hashed();
  const int file = open(paths[0].c_str(), O_RDWR);
  void* const page = mmap(nullptr, 10, PROT_WRITE, MAP_SHARED, file, 0);
  *static_cast<char*>(page) = '!';
  BOOST_CHECK_EQUAL(before.touched_file(world), paths[0]);
  munmap(page, 10);
  close(file);
}

BOOST_AUTO_TEST_SUITE_END()
