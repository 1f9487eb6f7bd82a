#include <boost/test/unit_test.hpp>
#include <cmath>
#include <filesystem>

#include "data/samples.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/data/dataset.hpp"
#include "support/files.hpp"
#include "support/helpers.hpp"

using namespace lockstep;
using namespace lockstep::test;
using Integers = std::vector<int32_t>;
using Labels = std::vector<int32_t>;
using Options = std::vector<std::pair<std::string, std::string>>;

namespace {

struct IntegerFiles : Files {
  std::unique_ptr<Dataset> open_integers(const std::string& bytes,
                                         const Options& options = {}) const {
    DataRequest integers = request(bytes, options, DataUse::prediction);
    integers.input_dtype = DType::i32;
    return open_dataset(integers);
  }
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(data_integer_inputs, IntegerFiles)

BOOST_AUTO_TEST_CASE(whole_numbers_arrive_exactly_with_the_fingerprint_of_floats) {
  const std::pair<std::string, Integers> cases[] = {
      {npy_row<int64_t>("<i8", {16'777'217, INT32_MAX, INT32_MIN}),
       {16'777'217, INT32_MAX, INT32_MIN}},
      {npy_row<double>("<f8", {16'777'217, -3, 3.0000000001}), {16'777'217, -3, 3}},
      {npy_row<float>("<f4", {0, -7, 0x1p30F}), {0, -7, 1 << 30}},
      {npy_row<uint16_t>("<f2", {0x3C00, 0xC000}), {1, -2}},
      {npy_row<uint16_t>(">u2", {0x0100}), {1}},
      {npy_row<uint8_t>("|b1", {0, 1}), {0, 1}},
      {npy_row<uint8_t>("|u1", {0, 7, 255}), {0, 7, 255}},
      {"a,b,c\n16777217,-0,1e3\n", {16'777'217, 0, 1000}}};
  for (const auto& [bytes, expected] : cases) {
    const auto dataset = open_integers(bytes);
    const Tensor found = read_all(*dataset).inputs[0];
    BOOST_CHECK(found.dtype == DType::i32 && (found.shape == Shape{1, std::ssize(expected)}));
    BOOST_CHECK(values_of<int32_t>(found) == expected);
    BOOST_CHECK_EQUAL(dataset->fingerprint(),
                      open_dataset(request(bytes, {}, DataUse::prediction))->fingerprint());
  }
}

BOOST_AUTO_TEST_CASE(shuffled_and_cropped_grains_hold_what_the_float_ones_do) {
  std::string table = "a,b,c,d,e,f,g,h,i,j,k,l,label\n";
  for (int cell = 0; cell < 13 * 20; ++cell) {
    table += std::to_string(cell) + (cell % 13 == 12 ? "\n" : ",");
  }
  DataRequest cropped =
      request(table, {{"sample-shape", "2x3x2"}, {"crop-size", "1x2"}, {"augment", "flip"}});
  cropped.recipe.shuffle = true;
  const Grain floats = read_all(*open_dataset(cropped));
  cropped.input_dtype = DType::i32;
  const Grain integers = read_all(*open_dataset(cropped));
  BOOST_CHECK(integers.inputs[0].shape == floats.inputs[0].shape);
  BOOST_CHECK(std::ranges::equal(integers.inputs[0].as<int32_t>(), floats.inputs[0].as<float>()));
  BOOST_CHECK(integers.inputs[1].bytes == floats.inputs[1].bytes);
}

BOOST_AUTO_TEST_CASE(other_values_are_refused_on_opening_with_their_place) {
  const std::pair<std::string, const char*> cases[] = {
      {"a,b\n1,2\n\n3,4.5\n", "t, line 4: value 1 is 4.5, but the model takes whole numbers"},
      {npy_row<int64_t>("<i8", {1, int64_t{1} << 31}), "t, row 0: value 1 is 2147483648"},
      {npy_row<int64_t>("<i8", {INT32_MIN - int64_t{1}}), "value 0 is -2147483649"},
      {npy_row<uint32_t>("<u4", {UINT32_MAX}), "fit int32"},
      {npy_row<double>("<f8", {16'777'216.5}), "value 0 is 16777216.5"},
      {npy_row<float>("<f4", {1, NAN}), "t, row 0: value 1 is nan"}};
  for (const auto& refused : cases) {
    CHECK_CONTAINS(error_of([&] { open_integers(refused.first); }), refused.second);
  }
}

BOOST_AUTO_TEST_CASE(a_value_that_the_scan_did_not_see_is_refused_when_it_is_read) {
  const auto dataset = open_integers(npy_row<float>("<f4", {1, 2}));
  for (const float value : {2.5F, NAN, INFINITY}) {
    write_file(scratch.path("t"), npy_row<float>("<f4", {1, value}));
    CHECK_CONTAINS(error_of([&] { read_all(*dataset); }), "t, row 0: value 1 is");
  }
}

BOOST_AUTO_TEST_CASE(a_uint8_input_refuses_what_would_wrap_around) {
  DataRequest bytes = request("a,b\n255,256\n", {}, DataUse::prediction);
  bytes.input_dtype = DType::u8;
  CHECK_CONTAINS(error_of([&] { read_all(*open_dataset(bytes)); }), "holds 256");
}

BOOST_AUTO_TEST_CASE(normalization_must_leave_whole_numbers) {
  const Grain shifted = read_all(*open_integers("a,b\n1,2\n", {{"mean", "1"}}));
  BOOST_CHECK((values_of<int32_t>(shifted.inputs[0]) == Labels{0, 1}));
  CHECK_CONTAINS(error_of([&] {
                   read_all(*open_integers("a,b\n1,2\n", {{"std", "2"}}));
                 }),
                 "gives 0.5");
  CHECK_CONTAINS(error_of([&] {
                   read_all(*open_integers("a,b\n16777219,2\n", {{"mean", "1"}}));
                 }),
                 "below 2^24");
}

BOOST_AUTO_TEST_CASE(synthetic_data_gives_the_signs_of_its_floats) {
  DataRequest synthetic = request_for({{"data", "synthetic"}, {"synthetic-samples", "8"}});
  const Tensor floats = read_all(*open_dataset(synthetic)).inputs[0];
  synthetic.input_dtype = DType::i32;
  const Tensor integers = read_all(*open_dataset(synthetic)).inputs[0];
  BOOST_CHECK(
      std::ranges::equal(integers.as<int32_t>(), floats.as<float>(),
                         [](int32_t id, float value) { return id == (value > 0 ? 1 : 0); }));
}

BOOST_AUTO_TEST_CASE(a_table_and_a_float32_file_make_one_set) {
  const std::string table = write_file(scratch.path("a.csv"), "a,b\n16777217,2\n");
  const std::string array = write_file(scratch.path("b.npy"), npy_row<float>("<f4", {3, 4}));
  const std::pair<std::string, Integers> cases[] = {{table + "," + array, {16'777'217, 2, 3, 4}},
                                                    {array + "," + table, {3, 4, 16'777'217, 2}}};
  for (const auto& [paths, expected] : cases) {
    DataRequest both = request_for({{"data", paths}}, DataUse::prediction);
    const auto floats = open_dataset(both);
    both.input_dtype = DType::i32;
    const auto integers = open_dataset(both);
    BOOST_CHECK(values_of<int32_t>(read_all(*integers).inputs[0]) == expected);
    BOOST_CHECK_EQUAL(integers->fingerprint(), floats->fingerprint());
    BOOST_CHECK(integers->info().schema[0].dtype == DType::i32);
  }
}

BOOST_AUTO_TEST_SUITE_END()

BOOST_FIXTURE_TEST_SUITE(data_pack, Files)

BOOST_AUTO_TEST_CASE(a_packed_set_is_the_same_set_under_the_same_options) {
  const std::string packed = scratch.path("packed.h5");
  for (const char* text : {"a,b,label\n1,2,1\n3,4,2\n", "a,b,label\n1,2,=dog\n3,4,cat\n"}) {
    DataRequest original = request(text, {{"label-offset", "1"}, {"sample-shape", "1x2x1"}});
    const auto before = open_dataset(original);
    DataRequest packing = original;
    packing.use = DataUse::packing;
    BOOST_CHECK_EQUAL(pack_dataset(packing, packed, 2, [](int64_t, int64_t) {}).fingerprint,
                      before->fingerprint());
    original.recipe.path = packed;
    const auto after = open_dataset(original);
    BOOST_CHECK_EQUAL(after->fingerprint(), before->fingerprint());
    BOOST_CHECK(class_names(after->info().schema) == class_names(before->info().schema));
    BOOST_CHECK(after->info().schema[0].columns == before->info().schema[0].columns);
    BOOST_CHECK((values_of<int32_t>(read_all(*after).inputs[1]) == Labels{0, 1}));
  }
}

BOOST_AUTO_TEST_CASE(an_abandoned_pack_leaves_no_file) {
  const auto stop_midway = [](int64_t done, int64_t samples) {
    if (done > 0 && done < samples) {
      fail("stopped");
    }
  };
  const DataRequest synthetic = request_for({{"data", "synthetic"}});
  CHECK_CONTAINS(error_of([&] { pack_dataset(synthetic, scratch.path("p.h5"), 2, stop_midway); },
                          ExitCode::failure),
                 "stopped");
  BOOST_CHECK(std::filesystem::is_empty(scratch.path("")));
}

BOOST_AUTO_TEST_CASE(the_fingerprint_notices_a_changed_value_label_or_order) {
  const auto fingerprint = [&](const std::string& rows) {
    return open_dataset(request("a,label\n" + rows))->fingerprint();
  };
  for (const char* changed : {"1,0\n2.5,1\n", "1,0\n2,0\n", "2,1\n1,0\n", "1,0\n"}) {
    BOOST_CHECK_NE(fingerprint(changed), fingerprint("1,0\n2,1\n"));
  }
}

BOOST_AUTO_TEST_SUITE_END()
