#include "data/axes.hpp"

#include <boost/test/unit_test.hpp>
#include <random>

#include "data/rows.hpp"
#include "data/samples.hpp"
#include "data/spooled_file.hpp"

using namespace lockstep;
using namespace lockstep::test;

namespace {

data::ArrayPointer blank_array(const Shape& shape) {
  const auto bytes = std::make_shared<data::SpooledFile>("a");
  bytes->append(std::vector<std::byte>(element_count(shape)));
  return data::raw_array({"a", DType::u8, shape}, bytes, 0);
}

// The stored order of the samples' axes, or the refusal.
std::string layout_of(const Shape& sample, const DataRequest& request = {}) {
  try {
    return data::axis_letters(
        data::input_axes({.inputs = blank_array(batched(2, sample))}, request));
  } catch (const Error& error) {
    return error.what();
  }
}

Shape target_shape(const Shape& x, const Shape& y, const DataRequest& request = {}) {
  const data::FileContents contents = {.inputs = blank_array(x), .targets = blank_array(y)};
  const auto axes = data::target_axes(contents, data::input_axes(contents, request), request);
  return data::Rows(contents.targets, axes, nullptr).shape();
}

}  // namespace

BOOST_AUTO_TEST_SUITE(data_axes)

BOOST_AUTO_TEST_CASE(bands_that_could_be_at_either_end_are_refused) {
  for (const Shape& sample : {Shape{9, 9, 30}, {10, 14, 6}, {16, 8, 12}, {3, 3, 50}, {7, 7, 7}}) {
    CHECK_CONTAINS(layout_of(sample), "--data-layout nchw or --data-layout nhwc");
  }
  CHECK_CONTAINS(layout_of({6, 8, 10, 5}), "--data-layout ncdhw or --data-layout ndhwc");
  BOOST_CHECK_EQUAL(layout_of({13, 9, 9}), "");
  BOOST_CHECK_EQUAL(layout_of({2, 6, 8, 10}), "");
  BOOST_CHECK_EQUAL(layout_of({6, 8, 10, 1}), "ndhwc");
  BOOST_CHECK_EQUAL(layout_of({6, 6, 6, 4}), "ndhwc");
}

BOOST_AUTO_TEST_CASE(the_schema_settles_later_files) {
  const auto trained = [](const Shape& shape, const char* axes, std::optional<DType> stored) {
    return DataRequest{
        .schema = {{.name = samples_field, .shape = shape, .axes = axes, .stored_dtype = stored}}};
  };
  BOOST_CHECK_EQUAL(layout_of({10, 14, 6}, trained({6, 8, 8}, "", DType::u8)), "nhwc");
  BOOST_CHECK_EQUAL(layout_of({7, 7, 7}, trained({7, 7, 7}, "nhwc", DType::u8)), "nhwc");
  // Images, and the first packed files, have no stored order that a later array could share.
  DataRequest in_order = trained({7, 7, 7}, "", DType::u8);
  CHECK_CONTAINS(layout_of({7, 7, 7}, in_order), "--data-layout");
  in_order.schema[0].array = "x";
  BOOST_CHECK_EQUAL(layout_of({7, 7, 7}, in_order), "");
  BOOST_CHECK_EQUAL(layout_of({10, 14, 6}, trained({10, 14, 6}, "", std::nullopt)), "");
  BOOST_CHECK_EQUAL(layout_of({6, 8, 10, 1}, trained({6, 8, 10, 1}, "", std::nullopt)), "");
}

BOOST_AUTO_TEST_CASE(targets_for_each_pixel_follow_their_samples) {
  BOOST_CHECK((target_shape({2, 6, 8, 3}, {2, 6, 8, 5}) == Shape{5, 6, 8}));
  BOOST_CHECK((target_shape({2, 6, 8, 3}, {2, 5, 6, 8}) == Shape{5, 6, 8}));
  BOOST_CHECK((target_shape({2, 6, 8, 3}, {2, 12, 16, 3}) == Shape{3, 12, 16}));
  BOOST_CHECK((target_shape({2, 6, 8, 3}, {2, 3, 12, 16}) == Shape{3, 12, 16}));
  BOOST_CHECK((target_shape({2, 6, 8, 3}, {2, 17, 2}) == Shape{17, 2}));
  const DataRequest migrated = {.schema = {{.name = samples_field, .shape = {3, 6, 8}},
                                           {.name = targets_field, .shape = {6, 8, 5}}}};
  BOOST_CHECK((target_shape({2, 6, 8, 3}, {2, 6, 8, 5}, migrated) == Shape{6, 8, 5}));
}

BOOST_AUTO_TEST_CASE(any_layout_gives_masks_and_further_inputs_the_order_of_the_model) {
  std::mt19937 random(5);
  std::string letters = "nchw";
  const auto stored = [&](int64_t channels) {
    const std::map<char, int64_t> extents = {{'n', 2}, {'c', channels}, {'h', 6}, {'w', 7}};
    Shape shape;
    for (const char letter : letters) {
      shape.push_back(extents.at(letter));
    }
    std::erase(shape, 0);
    return shape;
  };
  for (int trial = 0; trial < 50; ++trial) {
    std::ranges::shuffle(letters, random);
    const DataRequest request = request_for({{"data-layout", letters}});
    BOOST_CHECK((target_shape(stored(3), stored(5), request) == Shape{5, 6, 7}));
    BOOST_CHECK((target_shape(stored(3), stored(0), request) == Shape{6, 7}));
    const data::FileContents contents = {.inputs = blank_array(stored(3)),
                                         .extra_inputs = {{"depth", blank_array(stored(4))}}};
    const std::vector<int> axes = data::input_axes(contents, request);
    BOOST_CHECK(data::extra_input_axes(contents, axes, {.name = "depth", .shape = {4, 6, 7}},
                                       request) == axes);
  }
}

BOOST_AUTO_TEST_SUITE_END()
