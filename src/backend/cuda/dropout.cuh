#pragma once

#include "backend/cuda/kernel.cuh"
#include "backend/cuda/kernel.hpp"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cuda {

// A DropoutMask that a kernel draws as it goes.
struct InlineDropout {
  float probability;
  uint64_t key;
  const GrainConstants* grain;

  // `element` is the pack's place in its sample, and a multiple of Width.
  template <int Width>
  __device__ Pack<Width> apply(int64_t sample, int64_t element, Pack<Width> pack) const {
    static_assert(Width == 1 || Width == 4, "one draw gives four words");
    if (probability == 0) {
      return pack;
    }
    const RandomWords words =
        random_words(key, grain->step, static_cast<uint32_t>(grain->position + sample),
                     static_cast<uint32_t>(element / 4));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (Width == 4 || i == element % 4) {
        pack[i % Width] *= dropout_factor(words.word[i], probability);
      }
    }
    return pack;
  }
};

}  // namespace lockstep::cuda
