#include <atomic>
#include <boost/test/unit_test.hpp>
#include <cmath>
#include <map>
#include <numeric>
#include <set>
#include <thread>

#include "data/image/image.hpp"
#include "data/order.hpp"
#include "data/samples.hpp"
#include "data/transform.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/data/loader.hpp"
#include "support/files.hpp"
#include "support/helpers.hpp"

using namespace lockstep;
using namespace lockstep::data;
using namespace lockstep::test;
using Floats = std::vector<float>;

namespace {

std::vector<int64_t> epoch_rows(int64_t samples, int64_t values, uint64_t seed, int64_t epoch) {
  const EpochOrder order(samples, values, seed, epoch);
  std::vector<int64_t> rows(samples);
  for (int64_t place = 0; place < samples; ++place) {
    rows[place] = order.row(place);
  }
  return rows;
}

// Copies of one square image whose pixels count up from 1.
std::string counting_images(const Scratch& scratch, int64_t samples, int64_t side) {
  std::string pixels;
  for (int64_t i = 0; i < samples * side * side; ++i) {
    pixels += static_cast<char>(1 + i % (side * side));
  }
  write_file(scratch.path("labels"), idx_bytes({samples}, std::string(samples, '\0')));
  return write_file(scratch.path("images"), idx_bytes({samples, side, side}, pixels));
}

// The distinct images that the model gets, in units of a stored byte, with their counts.
std::map<std::vector<int>, int> images_seen(DataRequest request) {
  request.recipe.reading.divisor = 255;
  const auto dataset = open_dataset(request);
  const Floats values = values_of<float>(read_all(*dataset).inputs[0]);
  std::map<std::vector<int>, int> seen;
  std::vector<int> image;
  for (const float value : values) {
    image.push_back(static_cast<int>(std::lround(value * 255)));
    if (std::ssize(image) == element_count(dataset->info().schema[0].shape)) {
      ++seen[std::exchange(image, {})];
    }
  }
  return seen;
}

// Its grains hold only their span. Even ones are slow, and number 50 is unreadable.
class ProbeDataset final : public Dataset {
 public:
  const DataInfo& info() const override { return info_; }
  std::vector<std::string> places(const GrainSpan& span) const override {
    return std::vector<std::string>(span.samples, "a sample");
  }
  std::string fingerprint() const override { return ""; }
  Grain read(const GrainSpan& span) const override {
    if (span.first == 50) {
      refuse("grain 50 is damaged");
    }
    std::this_thread::sleep_for(std::chrono::microseconds(span.first % 2 == 0 ? 300 : 0));
    return {span, {}};
  }

 private:
  DataInfo info_;
};

Loader::Spans spans_up_to(int64_t end, std::atomic<int64_t>& issued) {
  return [end, &issued]() -> std::optional<GrainSpan> {
    return issued < end ? std::optional(GrainSpan{.first = issued++}) : std::nullopt;
  };
}

}  // namespace

BOOST_AUTO_TEST_SUITE(data_order)

BOOST_AUTO_TEST_CASE(every_epoch_has_each_sample_once) {
  RandomSequence random(1);
  for (int trial = 0; trial < 150; ++trial) {
    const int64_t samples = 1 + random.below(trial < 50 ? 9 : 4000);
    const int64_t values = 1 + random.below(1 << (trial % 2 == 0 ? 21 : 18));
    std::vector<int64_t> rows = epoch_rows(samples, values, random.word(), trial);
    std::sort(rows.begin(), rows.end());
    std::vector<int64_t> all(samples);
    std::iota(all.begin(), all.end(), 0);
    BOOST_CHECK(rows == all);
  }
}

// A resumed run relies on these, whichever version wrote its checkpoint.
BOOST_AUTO_TEST_CASE(the_order_is_frozen) {
  BOOST_CHECK_EQUAL(EpochOrder(60'000, 784, 1, 0).row(0), 13918);
  BOOST_CHECK_EQUAL(EpochOrder(60'000, 784, 1, 1).row(0), 48241);
  BOOST_CHECK_EQUAL(EpochOrder(60'000, 784, 2, 0).row(0), 53295);
  BOOST_CHECK_EQUAL(EpochOrder(1'281'167, 196'608, 1, 3).row(1'000'000), 167465);
  BOOST_CHECK_EQUAL(EpochOrder(int64_t{1} << 40, 10, 1, 0).row(int64_t{1} << 39), 44111969380);
}

BOOST_AUTO_TEST_CASE(all_orders_of_a_small_set_are_equally_likely) {
  std::map<std::vector<int64_t>, int> counts;
  for (int epoch = 0; epoch < 12'000; ++epoch) {
    ++counts[epoch_rows(5, 784, 7, epoch)];
  }
  BOOST_REQUIRE_EQUAL(counts.size(), 120);
  double chi_squared = 0;
  for (const auto& [rows, count] : counts) {
    chi_squared += (count - 100.0) * (count - 100.0) / 100;
  }
  BOOST_CHECK_LT(chi_squared, 172);  // the 99.9% point for 119 degrees of freedom
}

BOOST_AUTO_TEST_CASE(a_large_set_is_read_in_few_stretches_and_still_mixes_sorted_classes) {
  constexpr int64_t samples = 1'000'000;
  const int64_t window = window_blocks * block_rows(1 << 15);
  const EpochOrder order(samples, 1 << 15, 3, 0);
  std::set<int64_t> rows;
  std::set<int64_t> classes_in_first_batch;
  for (int64_t place = 0; place < samples / ceil_div(samples, window); ++place) {
    rows.insert(order.row(place));
    if (place < 256) {
      classes_in_first_batch.insert(order.row(place) / 10'000);
    }
  }
  const auto starts = [&](int64_t row) { return !rows.contains(row - 1); };
  BOOST_CHECK_LT(std::count_if(rows.begin(), rows.end(), starts), window_blocks + 16);
  BOOST_CHECK_GT(classes_in_first_batch.size(), 70);  // of 100; a full shuffle gives about 92
}

BOOST_AUTO_TEST_SUITE_END()

BOOST_AUTO_TEST_SUITE(data_transform)

BOOST_AUTO_TEST_CASE(a_sample_does_not_depend_on_the_grain_that_holds_it) {
  for (const char* augment : {"none", "flip,pad-crop:2", "crop", "resized-crop,flip"}) {
    const auto dataset = open_dataset(request_for({{"data", "synthetic"},
                                                   {"synthetic-samples", "40"},
                                                   {"synthetic-shape", "3x9x7"},
                                                   {"crop-size", "6x5"},
                                                   {"augment", augment}}));
    const Grain whole = dataset->read({.step = 5, .epoch = 2, .first = 8, .samples = 24});
    Floats pieces;
    for (int64_t at = 0; at < 24; at += 3) {
      const Floats piece = values_of<float>(dataset->read({5, 2, 8 + at, at, 3}).inputs[0]);
      pieces.insert(pieces.end(), piece.begin(), piece.end());
    }
    BOOST_CHECK_EQUAL(shape_text(whole.inputs[0].shape), "24x3x6x5");
    BOOST_CHECK(pieces == values_of<float>(whole.inputs[0]));
    const bool same_next_step =
        pieces == values_of<float>(dataset->read({6, 2, 8, 0, 24}).inputs[0]);
    BOOST_CHECK_EQUAL(same_next_step, std::string(augment) == "none");
  }
}

BOOST_AUTO_TEST_CASE(flips_and_crops_give_each_possible_image_and_no_other) {
  const Scratch scratch;
  const std::string path = counting_images(scratch, 900, 2);
  auto flipped = images_seen(request_for({{"data", path}, {"augment", "flip"}}));
  BOOST_CHECK_EQUAL(flipped.size(), 2);
  BOOST_CHECK_GT((flipped[{1, 2, 3, 4}]), 400);
  BOOST_CHECK_GT((flipped[{2, 1, 4, 3}]), 400);

  auto padded = images_seen(request_for({{"data", path}, {"augment", "pad-crop:1"}}));
  BOOST_CHECK_EQUAL(padded.size(), 9);
  for (const std::vector<int>& image :
       {std::vector{0, 0, 0, 1}, {4, 0, 0, 0}, {0, 0, 1, 2}, {2, 0, 4, 0}}) {
    BOOST_CHECK_GT(padded[image], 65);
  }
  BOOST_CHECK_EQUAL(images_seen(request_for({{"data", path}, {"augment", "pad-crop:3"}})).size(),
                    10);
  BOOST_CHECK_EQUAL(
      images_seen(request_for({{"data", path}, {"augment", "crop"}, {"crop-size", "1"}})).size(),
      4);
}

BOOST_AUTO_TEST_CASE(evaluation_takes_the_centre_and_never_augments) {
  const Scratch scratch;
  auto seen = images_seen(request_for({{"data", counting_images(scratch, 20, 4)},
                                       {"augment", "flip,resized-crop"},
                                       {"crop-size", "2"}},
                                      DataUse::evaluation));
  BOOST_CHECK_EQUAL((seen[{6, 7, 10, 11}]), 20);
}

BOOST_AUTO_TEST_CASE(resized_crops_span_the_stated_areas) {
  const Scratch scratch;
  const std::string path = counting_images(scratch, 500, 12);
  std::set<int> areas;
  for (const auto& [image, count] :
       images_seen(request_for({{"data", path}, {"augment", "resized-crop:0.25"}}))) {
    // Enlarging keeps the corner pixels, which tell where the box was.
    const int height = (image.back() - 1) / 12 - (image.front() - 1) / 12 + 1;
    const int width = (image.back() - 1) % 12 - (image.front() - 1) % 12 + 1;
    areas.insert(height * width);
    BOOST_CHECK_LE(std::max(height, width), 1.5 * std::min(height, width));
  }
  BOOST_CHECK_CLOSE(*areas.begin(), 36.0, 20);
  BOOST_CHECK_EQUAL(*areas.rbegin(), 144);
}

BOOST_AUTO_TEST_CASE(resampling_interpolates_and_averages) {
  const auto scaled = [](const Floats& row, int64_t outputs) {
    Floats out;
    const int64_t width = std::ssize(row);
    resample([&](int64_t, int64_t x,
                 std::span<float> to) { std::copy_n(&row[x], to.size(), to.begin()); },
             AxisFilter(1, 0, 1, 1), AxisFilter(width, 0, static_cast<double>(width), outputs),
             [&](std::span<float> from) { out.assign(from.begin(), from.end()); });
    return out;
  };
  BOOST_CHECK((scaled({0, 8}, 4) == Floats{0, 2, 6, 8}));
  BOOST_CHECK((scaled({3, 1, 4}, 3) == Floats{3, 1, 4}));
  BOOST_CHECK_EQUAL(scaled({0, 8, 16, 0, 80, 0}, 3)[1], (8 + 3 * 16 + 80) / 8);
}

BOOST_AUTO_TEST_CASE(every_byte_becomes_exactly_its_quotient) {
  for (int value = 0; value < 256; ++value) {
    const auto byte = static_cast<std::byte>(value);
    float converted = -1;
    Scaler(DType::u8, 255).convert(0, &byte, {&converted, 1});
    BOOST_CHECK_EQUAL(converted, static_cast<float>(value) / 255);
  }
}

BOOST_AUTO_TEST_CASE(bytes_are_divided_by_255_and_then_standardised_by_channel) {
  const Scratch scratch;
  write_file(scratch.path("labels"), idx_bytes({1}, "\x01"));
  const std::string path =
      write_file(scratch.path("images"), idx_bytes({1, 2, 1, 2}, "\xFF\x33\xFF\x33"));
  const auto dataset =
      open_dataset(request_for({{"data", path}, {"mean", "0.5,1"}, {"std", "0.25"}}));
  BOOST_CHECK((values_of<float>(read_all(*dataset).inputs[0]) ==
               Floats{2, (0.2F - 0.5F) * 4, 0, (0.2F - 1) * 4}));
  CHECK_CONTAINS(error_of([&] {
                   open_dataset(request_for({{"data", path}, {"mean", "1,2,3"}}));
                 }),
                 "--mean has 3 numbers");
}

BOOST_AUTO_TEST_CASE(options_that_cannot_work_are_refused) {
  const auto error = [](const std::string& name, const std::string& value, const char* shape) {
    return error_of([&] {
      open_dataset(request_for({{"data", "synthetic"}, {"synthetic-shape", shape}, {name, value}}));
    });
  };
  CHECK_CONTAINS(error("augment", "flip", "10"), "needs images");
  CHECK_CONTAINS(error("augment", "crop", "1x4x4"), "--crop-size");
  CHECK_CONTAINS(error("augment", "crop,pad-crop", "1x4x4"), "two crops");
  CHECK_CONTAINS(error("augment", "mirror", "1x4x4"), "one of");
  CHECK_CONTAINS(error("crop-size", "5", "1x4x4"), "larger");
  CHECK_CONTAINS(error("data-layout", "chw", "1x4x4"), "each axis once");
}

BOOST_AUTO_TEST_SUITE_END()

BOOST_AUTO_TEST_SUITE(data_synthetic)

BOOST_AUTO_TEST_CASE(class_means_of_the_training_rows_classify_other_held_out_rows) {
  DataRequest request = request_for({{"data", "synthetic"},
                                     {"synthetic-samples", "200"},
                                     {"synthetic-shape", "100"},
                                     {"shuffle", "false"}});
  request.classes = 4;
  const Grain training = read_all(*open_dataset(request));
  request.use = DataUse::evaluation;
  const Grain held_out = read_all(*open_dataset(request));
  BOOST_CHECK(training.inputs[0].bytes != held_out.inputs[0].bytes);

  std::vector<Floats> sums(4, Floats(100));
  for (size_t i = 0; i < 20'000; ++i) {
    sums.at(training.inputs[1].as<int32_t>()[i / 100])[i % 100] +=
        training.inputs[0].as<float>()[i];
  }
  int right = 0;
  for (size_t row = 0; row < 200; ++row) {
    const auto score = [&](const Floats& sum) {
      return std::inner_product(sum.begin(), sum.end(), &held_out.inputs[0].as<float>()[row * 100],
                                0.0F);
    };
    const auto best = std::max_element(sums.begin(), sums.end(), [&](const auto& a, const auto& b) {
      return score(a) < score(b);
    });
    right += best - sums.begin() == held_out.inputs[1].as<int32_t>()[row] ? 1 : 0;
  }
  BOOST_CHECK_GT(right, 190);
}

BOOST_AUTO_TEST_CASE(a_huge_set_opens_at_once_and_follows_the_request) {
  DataRequest request = request_for({{"data", "synthetic"}, {"synthetic-samples", "1e12"}});
  const auto dataset = open_dataset(request);
  BOOST_CHECK_EQUAL(dataset->info().classes, 10);
  BOOST_CHECK_EQUAL(
      shape_text(dataset->read({.first = 999'999'999'998, .samples = 2}).inputs[0].shape),
      "2x1x28x28");
  request.seed = 1;
  BOOST_CHECK_NE(open_dataset(request)->fingerprint(), dataset->fingerprint());
  request.targets = TargetKind::values;
  BOOST_CHECK_EQUAL(shape_text(open_dataset(request)->read({.samples = 3}).inputs.at(1).shape),
                    "3x1");
  request.use = DataUse::prediction;
  BOOST_CHECK_EQUAL(open_dataset(request)->read({.samples = 3}).inputs.size(), 1);
}

BOOST_AUTO_TEST_SUITE_END()

BOOST_AUTO_TEST_SUITE(data_loader)

BOOST_AUTO_TEST_CASE(grains_arrive_in_order_and_no_further_ahead_than_the_depth) {
  const ProbeDataset dataset;
  std::atomic<int64_t> issued = 0;
  Loader loader(std::bind_front(&Dataset::read, &dataset), spans_up_to(40, issued), 4, 6);
  for (int64_t i = 0; i < 40; ++i) {
    BOOST_CHECK_LE(issued, i + 6);
    BOOST_CHECK_EQUAL(loader.next().span.first, i);
  }
  CHECK_CONTAINS(error_of([&] { loader.next(); }, ExitCode::failure), "after its last");
}

BOOST_AUTO_TEST_CASE(an_error_arrives_in_its_grains_turn) {
  const ProbeDataset dataset;
  std::atomic<int64_t> issued = 45;
  Loader loader(std::bind_front(&Dataset::read, &dataset), spans_up_to(1000, issued), 3, 8);
  for (int64_t i = 45; i < 50; ++i) {
    BOOST_CHECK_EQUAL(loader.next().span.first, i);
  }
  CHECK_CONTAINS(error_of([&] { loader.next(); }), "grain 50");
  CHECK_CONTAINS(error_of([&] { loader.next(); }), "grain 50");
}

BOOST_AUTO_TEST_SUITE_END()
