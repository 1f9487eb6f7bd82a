#pragma once

#include <functional>

#include "backend/cpu/scratch.hpp"

namespace lockstep::cpu {

// A sum over blocks, each of which adds to an array of floats: a weight's gradient, summed over the
// pixels. A small array has too few outputs to share. So the blocks are cut into segments, by the
// shapes alone. Each segment adds its blocks first to last, and the segments are added in order.
class PartialSums {
 public:
  // One block's terms, for one of `slices` parts of the array.
  struct Step {
    int64_t block;
    bool adds;  // else it is its segment's first, and overwrites the sums
    float* sums;
    std::byte* scratch;
    int64_t slice;
    int64_t slices;

    // The slice's part of [0, count), in whole units.
    int64_t first_of(int64_t count, int64_t unit) const { return edge(slice, count, unit); }
    int64_t end_of(int64_t count, int64_t unit) const { return edge(slice + 1, count, unit); }

   private:
    int64_t edge(int64_t at, int64_t count, int64_t unit) const {
      return std::min(count, at * ceil_div(count, unit) / slices * unit);
    }
  };

  PartialSums(ScratchPlan& plan, int64_t blocks, int64_t floats);

  // Returns the total. With fewer segments than threads, the array is cut into up to `max_slices`.
  float* sum(const Context& ctx, int64_t block_cost, int64_t max_slices,
             const std::function<void(const Step&)>& add_block) const;

 private:
  int64_t blocks_;
  int64_t floats_;
  int64_t stride_;
  int64_t segments_;
  ScratchPlan::Part memory_;
};

}  // namespace lockstep::cpu
