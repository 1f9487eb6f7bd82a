#include "lockstep/session/scaling.hpp"

#include <boost/test/unit_test.hpp>

#include "lockstep/core/random.hpp"

using namespace lockstep;

namespace {

constexpr int64_t mega_floats = 1 << 20;

// A step of one second. Memory and latency cost nothing, and the link moves 10^9 bytes a second.
const Cluster plain_cluster = {
    .throughput = 64, .memory_speed = 1e12, .ranks_per_node = 1, .link_speed = 8, .latency = 0};

Workload workload_complete_at(double share) {
  return {.batch = 64, .grain = 8, .floats = mega_floats, .gradients = {{{0, mega_floats}, share}}};
}

}  // namespace

BOOST_AUTO_TEST_SUITE(scaling_estimate)

BOOST_AUTO_TEST_CASE(twelve_bytes_a_parameter_cross_the_link_and_the_backward_pass_hides_them) {
  const double on_the_wire = 12.0 * mega_floats * 3 / 4 / 1e9;
  BOOST_CHECK_CLOSE(ScalingModel(workload_complete_at(1), plain_cluster).step(4).seconds,
                    0.25 + on_the_wire, 1e-6);
  BOOST_CHECK_CLOSE(ScalingModel(workload_complete_at(0.5), plain_cluster).step(4).seconds, 0.25,
                    1e-6);
}

BOOST_AUTO_TEST_CASE(the_link_between_nodes_counts_only_beyond_one_node) {
  Cluster cluster = plain_cluster;
  cluster.ranks_per_node = 4;
  cluster.node_link_speed = 80;
  const ScalingModel model(workload_complete_at(1), cluster);
  BOOST_CHECK_CLOSE(model.step(4).exposed_seconds, 12.0 * mega_floats * 3 / 4 / 1e10, 1e-6);
  BOOST_CHECK_CLOSE(model.step(8).exposed_seconds, 12.0 * mega_floats * 7 / 8 / 1e9, 1e-6);
}

BOOST_AUTO_TEST_CASE(idle_ranks_call_for_a_smaller_grain_and_costly_passes_for_a_larger) {
  const ScalingModel model(workload_complete_at(0.5), plain_cluster);
  BOOST_CHECK_EQUAL(model.step(16).idle_workers, 8);
  BOOST_CHECK_EQUAL(model.step_at_best_grain(16).grain, 4);
  BOOST_CHECK_EQUAL(model.step_at_best_grain(4).grain, 8);

  Cluster slow_memory = plain_cluster;
  slow_memory.memory_speed = 0.5;
  BOOST_CHECK_EQUAL(
      ScalingModel(workload_complete_at(0.5), slow_memory).step_at_best_grain(4).grain, 16);
}

BOOST_AUTO_TEST_CASE(one_rank_has_the_given_speed_and_more_never_gain_more_than_their_number) {
  RandomSequence random(4);
  for (int round = 0; round < 200; ++round) {
    Workload workload = workload_complete_at(random.uniform(0, 1));
    workload.batch = 1 + random.below(5000);
    workload.grain = 1 + random.below(workload.batch);
    const Cluster cluster = {.throughput = random.uniform(1, 1e6),
                             .workers = 1 + random.below(4),
                             .memory_speed = random.uniform(1, 3000)};
    const ScalingModel model(workload, cluster);
    BOOST_CHECK_CLOSE(model.step(1).samples_per_second(), cluster.throughput, 1e-6);
    const int64_t ranks = 2 + random.below(1023);
    BOOST_CHECK(model.step(ranks).efficiency > 0 && model.step(ranks).efficiency < 1);
    BOOST_CHECK_LE(model.step_at_best_grain(ranks).seconds, model.step(ranks).seconds);
  }
}

BOOST_AUTO_TEST_CASE(buckets_cover_the_gradient_last_to_first_in_equal_pieces) {
  RandomSequence random(5);
  for (int round = 0; round < 200; ++round) {
    const int64_t floats = 1 + random.below(int64_t{1} << (1 + round % 30));
    const int64_t ranks = 1 + random.below(1 << (round % 11));
    const std::vector<Range> buckets = gradient_buckets(floats, ranks);
    int64_t end = buckets.front().first + buckets.front().count;
    BOOST_CHECK(buckets.front().first < floats && floats <= end);
    for (const Range& bucket : buckets) {
      BOOST_CHECK(bucket.first + bucket.count == end && bucket.count % (64 * ranks) == 0);
      end = bucket.first;
    }
    BOOST_CHECK_EQUAL(end, 0);
  }
}

BOOST_AUTO_TEST_SUITE_END()
