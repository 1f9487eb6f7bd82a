#pragma once

#include <span>
#include <vector>

#include "lockstep/backend/state_layout.hpp"
#include "lockstep/compiler/schedule.hpp"

namespace lockstep {

// The ranges in which a gradient is reduced, last to first, which is the order in which the
// backward pass completes them. There is at least one. They depend on no graph, so a rank without
// grains has the same. Those of a sharded state are whole tensors, whatever the ranks.
std::vector<Range> buckets_of(const ModelSpec& spec, Sharding sharding, int64_t ranks);

// How one schedule fills the buckets.
//
// Under Sharding::full, a rank has lasting sums only for its own shard. A grain adds to a window in
// its arena instead, which is cleared before the first addition. The window's memory is free again
// once the next bucket has ended, so by then the bucket must have been reduced.
struct BucketPlan {
  struct Window {
    int64_t offset = 0;  // in the arena; these two are in bytes
    int64_t bytes = 0;   // 0 for a bucket that gets nothing
    size_t first_instruction = 0;
  };

  // For each bucket, the number of instructions after which it and all earlier ones are complete.
  std::vector<size_t> ends;
  std::vector<Window> windows = {};  // by bucket; these two are empty without Sharding::full
  // By parameter, in bytes: word i of the flat sums lies in the arena at this plus 8 i.
  std::vector<int64_t> window_origins = {};

  // The number of buckets to which no later instruction adds.
  size_t complete_after(size_t instruction) const;
  // The windows to clear before an instruction.
  std::vector<Window> opening_at(size_t instruction) const;
};

// Places any windows in the schedule's arena.
BucketPlan plan_buckets(const ModelSpec& spec, Sharding sharding, std::span<const Range> buckets,
                        Schedule& schedule);

}  // namespace lockstep
