// Samples that stay in bytes for a GPU, beside the floats that a CPU gets.

#include <boost/test/unit_test.hpp>
#include <cmath>

#include "data/samples.hpp"
#include "lockstep/core/random.hpp"

using namespace lockstep;
using namespace lockstep::test;

namespace {

std::vector<float> looked_up(const Tensor& bytes, const Tensor& table) {
  const int64_t pixels = element_count(bytes.shape) / bytes.shape[0] / bytes.shape[1];
  std::vector<float> values;
  for (const uint8_t byte : bytes.as<uint8_t>()) {
    const int64_t row = std::ssize(values) / pixels % table.shape[0];
    values.push_back(table.as<float>()[row * 256 + byte]);
  }
  return values;
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(data_bytes, Files)

BOOST_AUTO_TEST_CASE(the_bytes_and_their_table_give_exactly_the_floats) {
  RandomSequence random(11);
  const char* augments[] = {"none", "flip", "flip,pad-crop:9", "crop", "resized-crop,flip"};
  for (int trial = 0; trial < 40; ++trial) {
    const int64_t height = 4 + random.below(6);
    const int64_t width = 4 + random.below(6);
    OptionList options = {{"data", "synthetic-bytes"},
                          {"synthetic-samples", "6"},
                          {"synthetic-shape", fmt::format("3x{}x{}", height, width)},
                          {"augment", augments[trial % 5]}};
    if (trial % 5 == 3 || random.below(2) == 0) {
      options.emplace_back("crop-size", fmt::format("{}x{}", height - 1, width - random.below(3)));
    }
    if (random.below(3) > 0) {
      options.emplace_back("mean", random.below(2) == 0 ? "0.45" : "0.485,0.456,0.406");
      options.emplace_back("std", random.below(2) == 0 ? "0.23" : "0.229,0.224,0.225");
    }
    const auto dataset = open_dataset(request_for(options));
    const GrainSpan span = {.step = trial, .samples = 6};
    const Grain floats = dataset->read(span);
    const Grain bytes = dataset->read_bytes(span);
    BOOST_REQUIRE(bytes.inputs[0].dtype == DType::u8);
    BOOST_REQUIRE(bytes.inputs[0].shape == floats.inputs[0].shape);
    BOOST_CHECK(looked_up(bytes.inputs[0], dataset->info().byte_values.value()) ==
                values_of<float>(floats.inputs[0]));
    BOOST_CHECK(bytes.inputs[1].bytes == floats.inputs[1].bytes);
  }
}

BOOST_AUTO_TEST_CASE(a_resize_of_bytes_is_the_nearest_byte_to_that_of_floats) {
  RandomSequence random(12);
  std::vector<uint8_t> pixels(size_t{9} * 11);
  std::ranges::generate(pixels, [&] { return static_cast<uint8_t>(random.below(256)); });
  const OptionList options = {
      {"sample-shape", "1x9x11"}, {"augment", "resized-crop,flip"}, {"divide-by", "1"}};
  const auto resized = [&](const std::string& file, int64_t step) {
    DataRequest unlabelled = request(file, options);
    unlabelled.reads_targets = false;
    return values_of<float>(read_all(*open_dataset(unlabelled), step).inputs[0]);
  };
  for (int64_t step = 0; step < 10; ++step) {
    const std::vector<float> expected =
        resized(npy_row("<f4", std::vector<float>(pixels.begin(), pixels.end())), step);
    const std::vector<float> got = resized(npy_row("|u1", pixels), step);
    for (size_t i = 0; i < expected.size(); ++i) {
      BOOST_REQUIRE_EQUAL(got.at(i), std::round(got[i]));
      BOOST_REQUIRE_LE(std::abs(got[i] - expected[i]), 0.5001F);
    }
  }
}

BOOST_AUTO_TEST_CASE(other_samples_have_no_table_and_stay_as_they_are) {
  DataRequest integers = request_for({{"data", "synthetic-bytes"}});
  integers.input_dtype = DType::i32;
  for (const DataRequest& other :
       {request_for({{"data", "synthetic"}}), integers,
        request_for({{"data", "synthetic-bytes"}, {"synthetic-shape", "2"}, {"mean", "1,2"}})}) {
    const auto dataset = open_dataset(other);
    BOOST_CHECK(!dataset->info().byte_values);
    BOOST_CHECK(dataset->read_bytes({.samples = 2}).inputs[0].bytes ==
                dataset->read({.samples = 2}).inputs[0].bytes);
  }
}

BOOST_AUTO_TEST_SUITE_END()
