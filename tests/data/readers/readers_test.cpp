// Files written by other libraries are tested in tests/e2e/test_data_formats.py.

#include <boost/test/unit_test.hpp>
#include <cmath>
#include <filesystem>

#include "data/rows.hpp"
#include "data/samples.hpp"
#include "data/spooled_file.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/data/dataset.hpp"
#include "lockstep/formats/hdf5.hpp"
#include "support/files.hpp"
#include "support/helpers.hpp"

using namespace lockstep;
using namespace lockstep::test;
using namespace std::string_literals;
using Floats = std::vector<float>;
using Names = std::vector<std::string>;

BOOST_FIXTURE_TEST_SUITE(data_limits, Files)

BOOST_AUTO_TEST_CASE(a_header_cannot_promise_more_than_its_file_holds) {
  CHECK_CONTAINS(error(idx_bytes({4'000'000'000, 1000, 1000}, "abc")), "truncated");
  CHECK_CONTAINS(error(idx_bytes({1 << 30, 1 << 30, 1 << 30}, "")), "beyond the limit");
  CHECK_CONTAINS(error(idx_bytes(Shape(9, 1), "a")), "9 axes");
  CHECK_CONTAINS(error(idx_bytes({0, 3}, "")), "empty");
  CHECK_CONTAINS(error(idx_bytes({2}, "abc")), "1 byte more");
  CHECK_CONTAINS(error(idx_bytes({2, 2}, "").substr(0, 9)), "truncated");
  CHECK_CONTAINS(error(npy_bytes("'<f4'", "(100000000000, 8)", "abcd")), "truncated");
  CHECK_CONTAINS(error(npy_bytes("'<f4'", "(1,)", "abcdefgh")), "4 bytes more");
  CHECK_CONTAINS(error("CDF\x01\0\0\0\0\0\0\0\x0A\0\0\0\x01\x7F\0\0\0"s), "truncated");
  CHECK_CONTAINS(error("CDF\x02\0\0\0\0\0\0\0\x0A\x7F\0\0\0"s), "damaged");
  CHECK_CONTAINS(error(npy_bytes("'<f4'", "(-1,)", "abcd")), "beyond the limit");
  CHECK_CONTAINS(error(npy_bytes("'<f4'", "(99999999999999999999,)", "")), "damaged");
  CHECK_CONTAINS(error(npy_bytes("'|O'", "(1,)", "abcd")), "plain numbers");
  CHECK_CONTAINS(error("\x93NUMPY\x02\x00\xFF\xFF\xFF\xFF"s), "beyond the limit");
}

BOOST_AUTO_TEST_CASE(other_kinds_of_file_are_named) {
  CHECK_CONTAINS(error(""), "empty");
  CHECK_CONTAINS(error("\x80\x02}q\x01"), "pickle");
  CHECK_CONTAINS(error("MATLAB 5.0 MAT-file\0\x01IM"s), "-v7.3");
  CHECK_CONTAINS(error("\x1F\x8B\x08\0\0\0\0\0\0\x03\x63"s), "truncated gzip");
  CHECK_CONTAINS(error("To be, or not to be\n"), "no rows of numbers");
  CHECK_CONTAINS(error(idx_bytes({1, 2}, "ab")), "+LABELS");
}

BOOST_AUTO_TEST_CASE(the_slab_cache_drops_the_least_recently_used) {
  data::SlabCache cache;
  std::vector<int64_t> loaded;
  for (const int64_t index : {0, 1, 2, 0, 3, 0, 2, 1}) {
    cache.get({nullptr, index}, [&] {
      loaded.push_back(index);
      return std::vector<std::byte>(24 << 20);  // the third passes the capacity
    });
  }
  BOOST_CHECK((loaded == std::vector<int64_t>{0, 1, 2, 3, 1}));
}

BOOST_AUTO_TEST_CASE(a_spool_continues_on_disk_once_its_memory_is_used_up) {
  data::SpooledFile spool("test");
  std::vector<int64_t> piece(100'003);
  constexpr int64_t pieces = 680;  // 519 MiB
  for (int64_t index = 0; index < pieces; ++index) {
    piece.front() = index;
    piece.back() = -index;
    spool.append(std::as_bytes(std::span(piece)));
  }
  for (int64_t index = 0; index < pieces; ++index) {
    spool.read(index * std::ssize(piece) * 8, std::as_writable_bytes(std::span(piece)));
    BOOST_CHECK(piece.front() == index && piece.back() == -index);
  }
  CHECK_CONTAINS(error_of([&] { spool.check_room(int64_t{1} << 60); }), "lockstep pack");
}

BOOST_AUTO_TEST_CASE(many_small_spools_share_one_file) {
  std::vector<std::unique_ptr<data::SpooledFile>> spools;
  const auto descriptors = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  const auto before = descriptors();
  for (int index = 0; index < 100; ++index) {
    spools.push_back(std::make_unique<data::SpooledFile>("test"));
    const std::string text = std::string(500'000, ' ') + std::to_string(index);
    spools.back()->append(std::as_bytes(std::span(text)));
    spools.back()->finish();
  }
  BOOST_CHECK_EQUAL(descriptors(), before + 1);
  for (int index = 0; index < 100; ++index) {
    BOOST_CHECK_EQUAL(spools[index]->text(500'000, 9), std::to_string(index));
  }
}

BOOST_AUTO_TEST_CASE(a_file_that_is_opened_again_must_be_unchanged) {
  const auto path = [&](int index) { return scratch.path("part" + std::to_string(index)); };
  std::vector<data::StoragePointer> files;
  files.reserve(200);
  for (int index = 0; index < 200; ++index) {
    files.push_back(data::open_storage(write_file(path(index), std::to_string(index))));
  }
  BOOST_CHECK_EQUAL(files[50]->text(0, 9), "50");
  std::filesystem::last_write_time(
      path(51), std::filesystem::last_write_time(path(51)) + std::chrono::seconds(1));
  CHECK_CONTAINS(error_of([&] { files[51]->text(0, 9); }, ExitCode::failure),
                 "part51 was changed while in use");
  std::filesystem::remove(path(52));
  CHECK_CONTAINS(error_of([&] { files[52]->text(0, 9); }, ExitCode::failure), "part52");
}

BOOST_AUTO_TEST_CASE(every_file_that_holds_values_is_listed) {
  const Names paths = {scratch.path("top.h5"), scratch.path("linked.h5"), scratch.path("source.h5"),
                       scratch.path("labels.raw")};
  write_file(paths[3], "\0\1"s);
  {
    using hdf5::Handle;
    const hdf5::Lock lock;
    const Floats values = {3, 4};
    hdf5::write_dataset(hdf5::create_file(paths[2]), "v", H5T_NATIVE_FLOAT, {2}, values.data());
    const hsize_t extent = 2;
    const Handle space(H5Screate_simple(1, &extent, nullptr));
    const Handle mapped(H5Pcreate(H5P_DATASET_CREATE));
    hdf5::check(H5Pset_virtual(mapped, space, "source.h5", "v", space));
    const Handle x(H5Dcreate2(hdf5::create_file(paths[1]), "x", H5T_NATIVE_FLOAT, space,
                              H5P_DEFAULT, mapped, H5P_DEFAULT));
    const Handle top = hdf5::create_file(paths[0]);
    hdf5::check(H5Lcreate_external("linked.h5", "x", top, "x", H5P_DEFAULT, H5P_DEFAULT));
    const Handle external(H5Pcreate(H5P_DATASET_CREATE));
    hdf5::check(H5Pset_external(external, "labels.raw", 0, 2));
    const Handle y(
        H5Dcreate2(top, "y", H5T_NATIVE_UINT8, space, H5P_DEFAULT, external, H5P_DEFAULT));
  }
  const auto dataset = open_dataset(request_for({{"data", paths[0]}, {"shuffle", "false"}}));
  BOOST_CHECK(dataset->files() == paths);
  BOOST_CHECK((values_of<float>(read_all(*dataset).inputs[0]) == Floats{3, 4}));
}

BOOST_AUTO_TEST_SUITE_END()
