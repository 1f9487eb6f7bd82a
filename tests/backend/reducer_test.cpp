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
  Range summed() const override { return {0, length}; }
  uint64_t* quanta() const override { return words.get(); }
  uint64_t* totals() const override { return nullptr; }
  void reduce(uint64_t* terms, int64_t count, int /*owner*/) override {
    start("reduce", {terms - quanta(), count});
  }
  void add(uint64_t* sums, uint64_t* /*terms*/, int64_t count) override {
    start("add", {sums - quanta(), count});
  }
  uint64_t* zeros(int64_t /*count*/) override { return quanta(); }
  void add_to_digest(uint64_t* /*words*/, Range range) override { start("digest", range); }
  void reduce_scatter(Range bucket) override { start("reduce_scatter", bucket); }
  void convert(Range shard) override { start("convert", shard); }
  void all_gather(Range bucket) override { start("all_gather", bucket); }
  bool is_ready() override { return polls_left-- <= 0; }
  void all_reduce_totals() override { log += "totals "; }
  void all_reduce_largest() override { log += "largest "; }
  void sum_squares() override { log += "squares "; }
  HostSums fetch() override {
    log += "fetch ";
    return {total_values.data(), largest.data(), squares.data(), 0};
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
  std::unique_ptr<uint64_t[]> words = std::make_unique<uint64_t[]>(256);
  std::vector<uint64_t> total_values = std::vector<uint64_t>(common_totals * total_words);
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

  Reducer make_reducer(Sharding sharding = Sharding::none) {
    layout = {spec, {.sharding = sharding}};
    return {spec, layout, world, backend, {{64, 64}, {0, 64}}};
  }

  static constexpr auto last_bucket = "reduce_scatter(64,64) convert(64,64) all_gather(64,64) ";
  static constexpr auto first_bucket = "reduce_scatter(0,64) convert(0,64) all_gather(0,64) ";
  ModelSpec spec;
  StateLayout layout;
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
  Reducer reducer(spec, layout, world, backend);
  reducer.begin({});
  reducer.advance(reducer.bucket_count());
  BOOST_CHECK_EQUAL(backend.log, "reduce_scatter(0,192) convert(0,192) all_gather(0,192) ");
}

BOOST_AUTO_TEST_CASE(the_results_hold_the_totals_the_maxima_and_the_norm_in_tensor_order) {
  add_to_total(correct_total, 2.5,
               [&](int64_t at, uint64_t more) { backend.total_values[at] += more; });
  // First to last, each 1 is lost. In the other order they would change the norm.
  spec.parameters.resize(100);
  backend.largest.resize(100);
  backend.squares.assign(100, 1);
  backend.squares[0] = 0x1p54;
  Reducer reducer = make_reducer();
  reducer.begin({});
  reducer.finish();
  const StepSums sums = reducer.results();
  BOOST_CHECK(sums.totals == std::vector<double>({0, 2.5, 0, 0}));
  BOOST_CHECK(std::vector(sums.largest.begin(), sums.largest.begin() + 2) ==
              std::vector<float>({3, INFINITY}));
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
  const auto ends_of = [&](Schedule schedule) { return reducer.plan(schedule).ends; };
  BOOST_CHECK(ends_of({{other, last, other, first, other}}) == Ends({2, 4}));
  BOOST_CHECK(ends_of({{last, first, fused_last}}) == Ends({3, 3}));  // tied weights
  BOOST_CHECK(ends_of({{other, first}}) == Ends({0, 2}));
  BOOST_CHECK(ends_of({{other, other}}) == Ends({0, 0}));
}

BOOST_AUTO_TEST_CASE(a_sharded_state_is_summed_on_its_owner_and_not_gathered) {
  Reducer reducer = make_reducer(Sharding::state);
  reducer.begin({});
  reducer.finish();
  BOOST_CHECK_EQUAL(backend.log, "reduce(64,64) reduce(0,64) totals largest ");
}

BOOST_AUTO_TEST_CASE(a_rank_with_fewer_grains_joins_every_round) {
  Reducer reducer = make_reducer(Sharding::full);
  Schedule schedule = {{{AddGradient{0, 0}}}};
  const BucketPlan plan = reducer.plan(schedule);
  std::vector<std::byte> arena(schedule.arena_bytes);
  reducer.begin({.grains_per_rank = 2});
  reducer.begin_round(plan, arena.data());
  reducer.drain(2);
  BOOST_CHECK_EQUAL(backend.calls(), "reduce(64,64) add(0,64) reduce(0,64) ");
  reducer.finish();
  BOOST_CHECK_EQUAL(backend.calls(), "reduce(64,64) reduce(0,64) totals largest ");
}

BOOST_AUTO_TEST_CASE(a_digest_takes_no_collective) {
  for (const Sharding sharding : {Sharding::none, Sharding::state}) {
    Reducer reducer = make_reducer(sharding);
    reducer.begin({.digests = true});
    reducer.advance(2);
    reducer.finish();
    reducer.results();
    BOOST_CHECK_EQUAL(backend.calls(), "digest(0,128) digest(128,40) fetch ");
  }
}

BOOST_AUTO_TEST_SUITE_END()
