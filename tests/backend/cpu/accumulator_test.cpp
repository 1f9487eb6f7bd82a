#include "backend/cpu/accumulator.hpp"

#include <boost/test/unit_test.hpp>
#include <cmath>

#include "lockstep/backend/sums.hpp"
#include "lockstep/core/random.hpp"
#include "support/helpers.hpp"

using namespace lockstep;

namespace {

// A small tensor, and one of several chunks that begins and ends inside a chunk.
struct TwoTensors {
  static constexpr int64_t width = 70;
  static constexpr int64_t count = 1000 * width;

  static ModelSpec make_spec() {
    ModelSpec spec;
    spec.add_parameter("small", {5});
    spec.add_parameter("large", {count / width, width});
    return spec;
  }

  TwoTensors() { accumulator.clear(constants); }

  std::vector<float> reduced_gradient() {
    reducer.begin(constants);
    reducer.finish();
    sums = reducer.results();
    const float* first = accumulator.gradient() + large.offset;
    return {first, first + count};
  }

  ModelSpec spec = make_spec();
  AddGradient large = {1, spec.parameters[1].offset};
  StepConstants constants = {.quantum_by_parameter = {0x1p-90, 0x1p-40}};
  World world;
  cpu::Workers workers{3};
  StateLayout layout{spec, {}};
  cpu::Accumulator accumulator{spec, layout, world, workers};
  Reducer reducer{spec, layout, world, accumulator};
  StepSums sums;
};

// From far below the quantum to near the end of the range.
std::vector<float> wide_gradient(int64_t seed, int64_t count) {
  RandomSequence random(seed);
  std::vector<float> values(count);
  for (float& value : values) {
    const auto exponent = static_cast<int>(random.below(56)) - 45;
    value = std::ldexp(random.uniform(-1, 1), exponent);
  }
  return values;
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(cpu_accumulator, TwoTensors)

BOOST_AUTO_TEST_CASE(workers_side_by_side_give_the_plain_sum_step_after_step) {
  constexpr int64_t grains = 7;
  for (int64_t step = 0; step < 2; ++step) {
    std::vector<std::vector<float>> gradients;
    std::vector<uint64_t> quanta(count);
    float largest = 0;
    for (int64_t grain = 0; grain < grains; ++grain) {
      gradients.push_back(wide_gradient(step * grains + grain, count));
      for (int64_t i = 0; i < count; ++i) {
        quanta[i] += to_quanta(gradients.back()[i], 1 / constants.quantum(1));
        largest = std::max(largest, std::abs(gradients.back()[i]));
      }
    }
    accumulator.clear(constants);
    workers.for_each(grains, [&](int64_t grain, int /*worker*/) {
      accumulator.add_gradient(large, gradients[grain].data(), count);
    });
    std::vector<float> expected(count);
    std::ranges::transform(quanta, expected.begin(),
                           [&](uint64_t sum) { return from_quanta(sum, constants.quantum(1)); });
    BOOST_CHECK(reduced_gradient() == expected);
    BOOST_CHECK(sums.largest == std::vector<float>({0, largest}));
  }
}

BOOST_AUTO_TEST_CASE(the_fast_conversion_rounds_as_the_plain_one_over_all_64_bits) {
  RandomSequence random(1);
  const std::span<uint64_t> quanta = accumulator.seal({large.offset, count});
  std::vector<float> expected;
  for (uint64_t& sum : quanta) {
    const uint64_t high = random.word();
    sum = static_cast<int64_t>(high << 32 | random.word()) >> (expected.size() % 64);
    expected.push_back(from_quanta(sum, constants.quantum(1)));
  }
  BOOST_CHECK(reduced_gradient() == expected);
}

BOOST_AUTO_TEST_CASE(tensors_that_share_a_chunk_keep_their_own_quanta) {
  const std::vector<float> tiny(5, 3e-19F);
  const std::vector<float> usual(count, 3);
  accumulator.add_gradient({0, 0}, tiny.data(), 5);
  accumulator.add_gradient(large, usual.data(), count);
  BOOST_CHECK(reduced_gradient() == usual);
  BOOST_CHECK(std::equal(tiny.begin(), tiny.end(), accumulator.gradient()));
}

BOOST_AUTO_TEST_CASE(rows_add_as_the_whole_table_with_zeros_between_them) {
  const std::vector<int32_t> rows = {999, 0, 233};  // the last crosses a chunk's edge
  const std::vector<float> gradient = wide_gradient(2, 3 * width);
  std::vector<float> table(count);
  for (int64_t i = 0; i < 3; ++i) {
    std::copy_n(&gradient[i * width], width, &table[rows[i] * width]);
  }
  accumulator.add_gradient(large, table.data(), count);
  const std::vector<float> expected = reduced_gradient();
  const std::vector<float> largest = sums.largest;

  accumulator.clear(constants);
  accumulator.add_rows(large, rows, gradient.data(), width);
  BOOST_CHECK(reduced_gradient() == expected);
  BOOST_CHECK(sums.largest == largest);
}

BOOST_AUTO_TEST_CASE(a_pass_that_was_never_reduced_leaves_nothing_behind) {
  accumulator.add_gradient(large, wide_gradient(3, count).data(), count);
  accumulator.clear(constants);
  BOOST_CHECK(reduced_gradient() == std::vector<float>(count));
}

BOOST_AUTO_TEST_CASE(a_digest_shows_any_flipped_bit_and_adds_up_over_grains) {
  constants.digests = true;
  const std::vector<float> gradient = wide_gradient(4, count);
  const auto digest_of = [&](int grains, int64_t word, uint64_t flipped) {
    accumulator.clear(constants);
    for (int grain = 0; grain < grains; ++grain) {
      accumulator.add_gradient(large, gradient.data(), count);
    }
    accumulator.quanta()[word] ^= flipped;
    reduced_gradient();
    return sums.digest;
  };
  const uint64_t sound = digest_of(1, 0, 0);
  BOOST_CHECK_EQUAL(digest_of(3, 0, 0), 3 * sound);
  RandomSequence random(5);
  for (int bit = 0; bit < 64; ++bit) {
    BOOST_CHECK_NE(digest_of(1, random.below(count), uint64_t{1} << bit), sound);
  }
}

BOOST_AUTO_TEST_CASE(a_bucket_that_has_left_takes_no_more) {
  const std::vector<float> ones(count, 1);
  accumulator.seal({large.offset, count});
  accumulator.add_gradient({0, 0}, ones.data(), 5);
  const auto add_late = [&] { accumulator.add_gradient(large, ones.data(), count); };
  CHECK_CONTAINS(test::error_of(add_late, ExitCode::failure), "had left");
}

BOOST_AUTO_TEST_CASE(workers_run_each_item_once_and_outlive_an_error) {
  for (int64_t round = 0; round < 2000; ++round) {
    std::vector<int> runs(round % 9);
    workers.for_each(std::ssize(runs), [&](int64_t item, int /*worker*/) { ++runs[item]; });
    BOOST_REQUIRE(runs == std::vector<int>(runs.size(), 1));
    if (round % 500 == 0) {
      const auto throwing = [&] {
        workers.for_each(5, [](int64_t /*item*/, int /*worker*/) { refuse("no good"); });
      };
      CHECK_CONTAINS(test::error_of(throwing), "no good");
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()
