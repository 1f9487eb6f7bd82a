#include "backend/reducer.hpp"

#include <boost/test/unit_test.hpp>
#include <cmath>
#include <utility>

#include "lockstep/backend/sums.hpp"
#include "lockstep/core/format.hpp"

using namespace lockstep;

namespace {

// Logs the Reducer's calls. Each collective is complete after `delay` polls.
struct RecordingBackend : ReducerBackend {
  int64_t array_length() const override { return length; }
  void reduce_scatter(Range bucket) override { start("reduce_scatter", bucket); }
  void convert(Range shard) override { start("convert", shard); }
  void all_gather(Range bucket) override { start("all_gather", bucket); }
  bool is_ready() override { return polls_left-- <= 0; }
  void all_reduce_totals() override { log += "totals "; }
  void all_reduce_largest() override { log += "largest "; }
  void sum_squares() override { log += "squares "; }
  HostSums fetch() override {
    log += "fetch ";
    return {totals.data(), largest.data(), squares};
  }

  void start(const char* name, Range range) {
    log += fmt::format("{}({},{}) ", name, range.first, range.count);
    polls_left = delay;
  }
  std::string calls() { return std::exchange(log, ""); }

  int64_t length = 0;
  int delay = 0;
  int polls_left = 0;
  std::string log;
  std::vector<uint64_t> totals = std::vector<uint64_t>(common_totals * total_words);
  std::vector<uint32_t> largest = {magnitude_bits(-3), magnitude_bits(INFINITY)};
  std::vector<double> squares = {9, 16};
};

// Two tensors of 64 floats each. They go into a bucket each, as they might on several ranks.
struct TwoBuckets {
  TwoBuckets() {
    spec.add_parameter("first", {64});
    spec.add_parameter("last", {64});
    backend.length = 128;
  }

  Reducer make_reducer() { return {spec, world, backend, {{64, 64}, {0, 64}}}; }

  static constexpr auto last_bucket = "reduce_scatter(64,64) convert(64,64) all_gather(64,64) ";
  static constexpr auto first_bucket = "reduce_scatter(0,64) convert(0,64) all_gather(0,64) ";
  ModelSpec spec;
  World world;
  RecordingBackend backend;
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(reducer, TwoBuckets)

BOOST_AUTO_TEST_CASE(a_bucket_starts_only_once_it_is_complete_in_every_step) {
  Reducer reducer = make_reducer();
  for (int step = 0; step < 2; ++step) {
    reducer.begin({});
    reducer.advance(0);
    BOOST_CHECK_EQUAL(backend.calls(), "");
    reducer.advance(1);
    reducer.advance(1);
    BOOST_CHECK_EQUAL(backend.calls(), last_bucket);
    reducer.finish();
    BOOST_CHECK_EQUAL(backend.calls(), first_bucket + std::string("totals largest "));
    reducer.results();
    BOOST_CHECK_EQUAL(backend.calls(), "squares fetch ");
  }
}

BOOST_AUTO_TEST_CASE(a_slow_collective_neither_blocks_nor_changes_the_order) {
  backend.delay = 3;
  Reducer reducer = make_reducer();
  reducer.begin({});
  reducer.advance(2);
  BOOST_CHECK_EQUAL(backend.log, "reduce_scatter(64,64) ");
  reducer.finish();
  BOOST_CHECK_EQUAL(backend.log, std::string(last_bucket) + first_bucket + "totals largest ");
}

BOOST_AUTO_TEST_CASE(a_pass_without_gradients_reduces_only_the_totals) {
  Reducer reducer = make_reducer();
  reducer.begin({.sums_gradients = false});
  reducer.advance(1);
  reducer.finish();
  BOOST_CHECK_EQUAL(reducer.results().gradient_norm, 0);
  BOOST_CHECK_EQUAL(backend.log, "totals fetch ");
}

BOOST_AUTO_TEST_CASE(the_bucket_of_the_last_parameters_ends_with_the_back_ends_padding) {
  backend.length = 192;
  Reducer reducer(spec, world, backend);
  reducer.begin({});
  reducer.advance(reducer.bucket_count());
  BOOST_CHECK_EQUAL(backend.log, "reduce_scatter(0,192) convert(0,192) all_gather(0,192) ");
}

BOOST_AUTO_TEST_CASE(the_results_hold_the_totals_the_maxima_and_the_norm_in_chunk_order) {
  add_to_total(correct_total, 2.5, [&](int64_t at, uint64_t more) { backend.totals[at] += more; });
  // First to last, each 1 is lost. In the other order they would change the norm.
  backend.squares.assign(100, 1);
  backend.squares[0] = 0x1p54;
  Reducer reducer = make_reducer();
  reducer.begin({});
  reducer.finish();
  const StepSums sums = reducer.results();
  BOOST_CHECK(sums.totals == std::vector<double>({0, 2.5, 0, 0}));
  BOOST_CHECK(sums.largest == std::vector<float>({3, INFINITY}));
  BOOST_CHECK_EQUAL(sums.gradient_norm, 0x1p27);
}

BOOST_AUTO_TEST_CASE(a_bucket_ends_after_the_last_addition_to_it_or_to_an_earlier_bucket) {
  const Instruction other = {LossSeed{}};
  const Instruction first = {AddGradient{0, 0}};
  const Instruction last = {AddGradient{1, 64}};
  Instruction fused_last = other;
  fused_last.epilogues.push_back({last.op});
  const Reducer reducer = make_reducer();
  using Ends = std::vector<size_t>;
  BOOST_CHECK(reducer.bucket_ends({{other, last, other, first, other}}) == Ends({2, 4}));
  BOOST_CHECK(reducer.bucket_ends({{last, first, fused_last}}) == Ends({3, 3}));  // tied weights
  BOOST_CHECK(reducer.bucket_ends({{other, first}}) == Ends({0, 2}));
  BOOST_CHECK(reducer.bucket_ends({{other, other}}) == Ends({0, 0}));
}

BOOST_AUTO_TEST_SUITE_END()
