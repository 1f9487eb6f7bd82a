// What bytes mean, and how targets with a value for each pixel follow their images.

#include <boost/test/unit_test.hpp>
#include <numeric>

#include "data/samples.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/formats/schema_json.hpp"

using namespace lockstep;
using namespace lockstep::test;

namespace {

using Bytes = std::vector<uint8_t>;
using Numbers = std::vector<float>;
using Indices = std::vector<int32_t>;

struct ArrayPairs : Files {
  template <class Value>
  std::string save(const std::string& name, const Shape& shape, const std::vector<Value>& values) {
    const char* type = std::is_same_v<Value, uint8_t> ? "'|u1'"
                       : std::is_same_v<Value, float> ? "'<f4'"
                                                      : "'<i4'";
    std::string extents;
    for (const int64_t extent : shape) {
      extents += std::to_string(extent) + ", ";
    }
    return write_file(scratch.path(name), npy_bytes(type, "(" + extents + ")",
                                                    {reinterpret_cast<const char*>(values.data()),
                                                     values.size() * sizeof(Value)}));
  }

  // For regression, unless the test says otherwise.
  template <class X, class Y>
  DataRequest pair(const Shape& x_shape, const std::vector<X>& x, const Shape& y_shape,
                   const std::vector<Y>& y, OptionList options = {}) {
    options.emplace_back("data", save("a.npy", x_shape, x) + "+" + save("b.npy", y_shape, y));
    options.emplace_back("shuffle", "false");
    DataRequest made = request_for(options);
    made.targets = TargetKind::values;
    return made;
  }

  template <class X>
  DataRequest row(const std::vector<X>& x, const OptionList& options = {}) {
    return pair({1, std::ssize(x)}, x, {1}, Numbers{0}, options);
  }

  template <class Y>
  DataRequest mask(const std::vector<Y>& labels, const OptionList& options = {}) {
    return as_labels(pair({1, 2, 2}, Numbers{1, 2, 3, 4}, {1, 2, 2}, labels, options));
  }

  static DataRequest as_labels(DataRequest made) {
    made.integer_targets = made.cross_entropy = true;
    return made;
  }

  // Through its stored form, as a checkpoint would give it.
  static Schema schema_of(const DataRequest& training) {
    return parse_schema(schema_json(open_dataset(training)->info().schema), "the test");
  }

  static DataRequest later(DataRequest next, const Schema& schema) {
    next.use = DataUse::evaluation;
    next.schema = schema;
    return next;
  }

  static Numbers x_of(const DataRequest& made) {
    return values_of<float>(read_all(*open_dataset(made)).inputs[0]);
  }

  template <class Value>
  static std::vector<Value> y_of(const DataRequest& made) {
    return values_of<Value>(read_all(*open_dataset(made)).inputs[1]);
  }

  static std::string refusal(const DataRequest& made) {
    return error_of([&] { open_dataset(made); });
  }
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(data_scaling, ArrayPairs)

BOOST_AUTO_TEST_CASE(bytes_are_pixels_or_flags_or_else_refused) {
  BOOST_CHECK((x_of(row(Bytes{0, 51, 204})) == Numbers{0, 0.2F, 0.8F}));
  BOOST_CHECK((x_of(row(Bytes{0, 1, 1})) == Numbers{0, 1, 1}));
  CHECK_CONTAINS(refusal(row(Bytes{0, 1, 2})), "--divide-by 1");
  BOOST_CHECK((x_of(row(Bytes{0, 1, 2}, {{"divide-by", "1"}})) == Numbers{0, 1, 2}));
  BOOST_CHECK(
      (x_of(row(Indices{4, 16}, {{"divide-by", "16"}, {"mean", "1"}})) == Numbers{-0.75, 0}));
}

BOOST_AUTO_TEST_CASE(later_data_comes_out_on_the_scale_of_the_training_data) {
  const Schema pixels = schema_of(row(Bytes{0, 255}));
  BOOST_CHECK((x_of(later(row(Bytes{0, 51}), pixels)) == Numbers{0, 0.2F}));
  BOOST_CHECK((x_of(later(row(Indices{0, 51}), pixels)) == Numbers{0, 0.2F}));
  BOOST_CHECK((x_of(later(row(Numbers{0, 0.2F}), pixels)) == Numbers{0, 0.2F}));
  CHECK_CONTAINS(refusal(later(row(Numbers{0, 51}), pixels)), "--divide-by 255");
  CHECK_CONTAINS(refusal(later(row(Bytes{0, 1}), pixels)), "--divide-by 1");

  BOOST_CHECK(
      (x_of(later(row(Bytes{0, 204}), schema_of(row(Indices{0, 255})))) == Numbers{0, 204}));
  BOOST_CHECK((x_of(later(row(Bytes{0, 204}), schema_of(row(Numbers{0, 1})))) == Numbers{0, 0.8F}));
  CHECK_CONTAINS(refusal(later(row(Bytes{0, 204}), schema_of(row(Numbers{-2, 2})))), "--divide-by");
  CHECK_CONTAINS(refusal(later(row(Bytes{0, 255}), schema_of(row(Bytes{0, 1})))), "--divide-by");
}

BOOST_AUTO_TEST_CASE(raw_pixels_and_fractions_are_not_taken_for_each_other) {
  const auto image = [&](float high) { return pair({1, 1, 2}, Numbers{0, high}, {1}, Numbers{0}); };
  const Schema fractions = schema_of(image(1));
  CHECK_CONTAINS(refusal(later(image(250), fractions)), "--divide-by");
  const Schema raw = schema_of(image(250));
  CHECK_CONTAINS(refusal(later(image(0.9F), raw)), "--divide-by");

  const OptionList stated = {{"divide-by", "255"}};
  const Schema dark = schema_of(row(Bytes{0, 51}, stated));
  BOOST_CHECK((x_of(later(row(Numbers{0, 0.2F}, stated), dark)) == Numbers{0, 0.2F}));
  const Schema divided_flags = schema_of(row(Bytes{0, 1}, stated));
  BOOST_CHECK((x_of(later(row(Bytes{0, 1}), divided_flags)) == Numbers{0, 1 / 255.0F}));
}

BOOST_AUTO_TEST_CASE(byte_targets_are_scaled_only_where_they_are_images) {
  const Bytes image = {0, 51, 204, 255};
  BOOST_CHECK((y_of<float>(pair({1, 2, 2}, image, {1, 2, 2}, image)) == Numbers{0, 0.2F, 0.8F, 1}));
  BOOST_CHECK((y_of<float>(pair({1, 4}, image, {1, 4}, image)) == Numbers{0, 0.2F, 0.8F, 1}));
  BOOST_CHECK((y_of<float>(pair({1, 4}, image, {1}, Bytes{200})) == Numbers{200}));
  BOOST_CHECK(
      (y_of<float>(pair({1, 2, 2}, image, {1, 2, 2}, Bytes{0, 1, 1, 0})) == Numbers{0, 1, 1, 0}));
  CHECK_CONTAINS(refusal(pair({1, 2, 2}, image, {1, 2, 2}, Bytes{0, 9, 1, 0})),
                 "--divide-targets-by");
}

BOOST_AUTO_TEST_CASE(another_divisor_or_void_label_is_a_change_but_another_type_is_not) {
  const Schema pixels = schema_of(row(Bytes{0, 255}));
  BOOST_CHECK(scaling_changes(pixels, schema_of(row(Numbers{0, 1}))).empty());
  BOOST_CHECK_EQUAL(
      scaling_changes(pixels, schema_of(row(Bytes{0, 255}, {{"divide-by", "1"}}))).at(0),
      "the divisor of x: 255 -> 1");
  const Schema plain = schema_of(mask(Bytes{0, 1, 2, 3}));
  BOOST_CHECK_EQUAL(
      scaling_changes(plain, schema_of(mask(Bytes{0, 1, 2, 3}, {{"void-label", "3"}}))).at(0),
      "void-label: none -> 3");
}

BOOST_AUTO_TEST_SUITE_END()

BOOST_FIXTURE_TEST_SUITE(data_masks, ArrayPairs)

BOOST_AUTO_TEST_CASE(a_void_label_becomes_padding) {
  BOOST_CHECK((y_of<int32_t>(mask(Bytes{0, 2, 255, 1})) == Indices{0, 2, -1, 1}));
  BOOST_CHECK((y_of<int32_t>(mask(Indices{0, 2, 255, -100})) == Indices{0, 2, -1, -1}));
  BOOST_CHECK((y_of<int32_t>(mask(Bytes{0, 254, 255, 1})) == Indices{0, 254, 255, 1}));
  BOOST_CHECK(
      (y_of<int32_t>(mask(Bytes{0, 19, 3, 1}, {{"void-label", "19"}})) == Indices{0, -1, 3, 1}));
  BOOST_CHECK(
      (y_of<int32_t>(mask(Bytes{0, 2, 3, 1}, {{"label-offset", "1"}})) == Indices{-1, 1, 2, 0}));
  BOOST_CHECK_EQUAL(schema_of(mask(Bytes{0, 2, 255, 1})).back().high, 2);
  CHECK_CONTAINS(refusal(mask(Bytes{0, 255, 255, 0})), "binary-cross-entropy");
  const Schema without_void = schema_of(mask(Bytes{0, 1, 2, 1}));
  BOOST_CHECK(
      (y_of<int32_t>(later(mask(Bytes{0, 255, 255, 0}), without_void)) == Indices{0, -1, -1, 0}));
}

BOOST_AUTO_TEST_CASE(a_samples_void_label_survives_packing) {
  DataRequest labels = pair({3, 1}, Numbers{1, 2, 3}, {3}, Indices{2, 99, 1},
                            {{"void-label", "99"}, {"label-offset", "1"}});
  labels.targets = TargetKind::classes;
  DataRequest packing = labels;
  packing.use = DataUse::packing;
  labels.cross_entropy = true;
  BOOST_CHECK((y_of<int32_t>(labels) == Indices{1, -1, 0}));
  labels.recipe.path = scratch.path("packed.h5");
  pack_dataset(packing, labels.recipe.path, 1, [](int64_t, int64_t) {});
  BOOST_CHECK((y_of<int32_t>(labels) == Indices{1, -1, 0}));
}

BOOST_AUTO_TEST_CASE(a_void_label_does_not_keep_the_others_from_naming_their_classes) {
  DataRequest labels =
      pair({3, 1}, Numbers{1, 2, 3}, {3}, Indices{2, 99, 1}, {{"void-label", "99"}});
  labels.targets = TargetKind::classes;
  labels.cross_entropy = true;
  const Schema folders = {
      {.name = samples_field},
      {.name = targets_field, .role = Role::target, .classes = {"1", "2", "5"}}};
  BOOST_CHECK((y_of<int32_t>(later(labels, folders)) == Indices{1, -1, 0}));
}

BOOST_AUTO_TEST_CASE(large_integer_targets_stay_exact) {
  const Indices ids = {16'777'217, 2'000'000'001, -5, 255};
  DataRequest own_loss = mask(ids);
  own_loss.cross_entropy = false;
  BOOST_CHECK(y_of<int32_t>(own_loss) == ids);
}

// Each target is a copy of its image, at the same or twice the size, so it must stay one.
BOOST_AUTO_TEST_CASE(per_pixel_targets_move_with_their_images) {
  RandomSequence random(5);
  const std::vector<std::string> augments = {"flip", "crop", "flip,pad-crop:2", "none"};
  for (int trial = 0; trial < 40; ++trial) {
    const int64_t samples = 6;
    const int64_t height = 5 + random.below(3);
    const int64_t width = 5 + random.below(3);
    const int64_t zoom = 1 + random.below(2);
    Indices x(samples * height * width);
    std::iota(x.begin(), x.end(), 1000);
    Indices y;
    for (int64_t row = 0; row < samples * height * zoom; ++row) {
      for (int64_t column = 0; column < width * zoom; ++column) {
        y.push_back(x[row / zoom * width + column / zoom]);
      }
    }
    const DataRequest values =
        pair({samples, height, width}, x, {samples, height * zoom, width * zoom}, y,
             {{"augment", augments[trial % 4]}, {"crop-size", "3x4"}});
    const Grain grain = read_all(*open_dataset(values), trial);
    const Tensor labels = read_all(*open_dataset(as_labels(values)), trial).inputs[1];
    BOOST_REQUIRE((labels.shape == Shape{samples, 3 * zoom, 4 * zoom}));
    for (int64_t at = 0; at < element_count(labels.shape); ++at) {
      const float pixel =
          grain.inputs[0].as<float>()[at / (4 * zoom) / zoom * 4 + at % (4 * zoom) / zoom];
      BOOST_REQUIRE_EQUAL(grain.inputs[1].as<float>()[at], pixel);
      BOOST_REQUIRE_EQUAL(labels.as<int32_t>()[at], pixel == 0 ? -1 : static_cast<int>(pixel));
    }
  }
}

BOOST_AUTO_TEST_CASE(a_resized_crop_interpolates_values_but_never_mixes_labels) {
  constexpr int64_t side = 12;
  Indices columns(20 * side * side);  // each pixel holds ten times its column
  for (size_t at = 0; at < columns.size(); ++at) {
    columns[at] = static_cast<int32_t>(at % side * 10);
  }
  const DataRequest values = pair({20, side, side}, columns, {20, side, side}, columns,
                                  {{"augment", "flip,resized-crop"}});
  const Grain grain = read_all(*open_dataset(values));
  BOOST_CHECK(grain.inputs[0].bytes == grain.inputs[1].bytes);
  const Indices labels = y_of<int32_t>(as_labels(values));
  for (size_t at = 0; at < labels.size(); ++at) {
    BOOST_REQUIRE_EQUAL(labels[at] % 10, 0);
    BOOST_REQUIRE_LE(std::abs(labels[at] - grain.inputs[0].as<float>()[at]), 5.001);
  }
}

BOOST_AUTO_TEST_CASE(targets_that_cannot_follow_are_refused_unless_they_are_fixed) {
  const Numbers x(8 * 4 * 4, 1);
  Numbers y(8 * 3 * 3);
  std::iota(y.begin(), y.end(), 0.0F);
  CHECK_CONTAINS(refusal(pair({8, 4, 4}, x, {8, 3, 3}, y, {{"augment", "flip"}})),
                 "--fixed-targets");
  BOOST_CHECK(y_of<float>(pair({8, 4, 4}, x, {8, 3, 3}, y,
                               {{"augment", "flip"}, {"fixed-targets", "true"}})) == y);
  BOOST_CHECK(y_of<float>(pair({8, 4, 4}, x, {8, 9}, y, {{"augment", "flip"}})) == y);

  DataRequest own_loss = mask(Indices{0, 1, 2, 3}, {{"augment", "pad-crop"}});
  own_loss.cross_entropy = false;
  CHECK_CONTAINS(refusal(own_loss), "--void-label");
}

BOOST_AUTO_TEST_SUITE_END()
