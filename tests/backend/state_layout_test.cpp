#include "lockstep/backend/state_layout.hpp"

#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <utility>

#include "backend/buckets.hpp"
#include "lockstep/core/random.hpp"

using namespace lockstep;

namespace {

// Tensors from one float to several chunks, of which some are Muon's, and running statistics.
ModelSpec random_spec(RandomSequence& random) {
  ModelSpec spec;
  for (int64_t tensors = 1 + random.below(9); tensors > 0; --tensors) {
    spec.add_parameter("w", {1 + random.below(random.below(2) == 0 ? 100 : 100'000)});
    spec.parameters.back().is_muon_matrix = random.below(4) == 0;
  }
  spec.add_buffer("b", {70});
  spec.average_floats = spec.parameter_floats + 10;
  return spec;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(state_layout)

BOOST_AUTO_TEST_CASE(every_element_has_one_owner_and_no_chunk_or_muon_matrix_has_two) {
  RandomSequence random(1);
  for (int trial = 0; trial < 100; ++trial) {
    const ModelSpec spec = random_spec(random);
    const std::vector<ParameterChunk> chunks = parameter_chunks(spec);
    const int64_t ranks = 1 + random.below(12);
    int64_t end = spec.parameter_floats;
    int64_t owned_chunks = 0;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const StateLayout layout(spec, {2, true, Sharding::state, ranks, rank});
      const Range own = layout.own();
      BOOST_REQUIRE_EQUAL(own.end(), std::exchange(end, own.first));
      BOOST_CHECK_EQUAL(layout.held_floats(StateArray::average), own.count + 10);
      const auto is_cut = [&](Range range) { return overlap(range, own).count % range.count != 0; };
      BOOST_CHECK(std::ranges::none_of(chunks, is_cut, &ParameterChunk::range));
      for (const TensorSpec& tensor : spec.parameters) {
        BOOST_CHECK(!(tensor.is_muon_matrix && is_cut({tensor.offset, tensor.size()})));
      }
      owned_chunks += layout.own_chunks(chunks).count;

      int64_t supplied = 0;
      for (const auto [range, owner] :
           layout.parts(StateArray::average, {0, spec.average_floats})) {
        supplied += owner == rank ? range.count : 0;
        BOOST_CHECK_EQUAL(overlap(range, own).count,
                          owner == rank && range.first < spec.parameter_floats ? range.count : 0);
      }
      BOOST_CHECK_EQUAL(supplied, own.count + (rank == 0 ? 10 : 0));
    }
    BOOST_CHECK_EQUAL(end, 0);
    BOOST_CHECK_EQUAL(owned_chunks, std::ssize(chunks));
  }
}

BOOST_AUTO_TEST_CASE(shards_are_even_to_a_chunk_also_within_one_large_tensor) {
  ModelSpec spec;
  spec.add_parameter("table", {50257, 768});
  spec.add_parameter("bias", {768});
  for (int64_t rank = 0; rank < 7; ++rank) {
    const int64_t count = StateLayout(spec, {0, false, Sharding::full, 7, rank}).own().count;
    BOOST_CHECK_LE(std::abs(count - spec.parameter_floats / 7), ParameterChunk::max_floats);
  }
}

BOOST_AUTO_TEST_CASE(windows_share_memory_only_once_the_next_bucket_has_ended) {
  RandomSequence random(2);
  for (int trial = 0; trial < 100; ++trial) {
    const ModelSpec spec = random_spec(random);
    Schedule schedule;
    for (int i = static_cast<int>(spec.parameters.size()) - 1; i >= 0; --i) {
      // Now and then out of turn, as for tied weights.
      const int index = random.below(4) == 0 ? static_cast<int>(random.below(i + 1)) : i;
      schedule.instructions.push_back({AddGradient{index, spec.parameters[index].offset}});
    }
    const std::vector<Range> buckets = buckets_of(spec, Sharding::full, 3);
    const BucketPlan plan = plan_buckets(spec, Sharding::full, buckets, schedule);
    for (size_t later = 0; later < buckets.size(); ++later) {
      const BucketPlan::Window& b = plan.windows[later];
      BOOST_CHECK_LE(b.offset + b.bytes, schedule.arena_bytes);
      for (size_t earlier = 0; earlier < later; ++earlier) {
        const BucketPlan::Window& a = plan.windows[earlier];
        if (overlap({a.offset, a.bytes}, {b.offset, b.bytes}).count > 0) {
          BOOST_CHECK_GE(b.first_instruction, plan.ends[earlier + 1]);
        }
      }
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()
