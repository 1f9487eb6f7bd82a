#pragma once

#include <cstdint>

namespace lockstep::cpu {

// One sample's part of a DropoutMask.
struct SampleDropout {
  uint64_t key;
  float probability;
  uint64_t step;
  uint32_t position;

  // Writes the `count` factors from element `first` on, which must be a multiple of 4.
  void draw(int64_t first, int64_t count, float* factors) const;
};

}  // namespace lockstep::cpu
