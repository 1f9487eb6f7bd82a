#pragma once

// A thread's place in nested loops over two strided arrays.

#include "backend/cuda/kernel.cuh"
#include "lockstep/compiler/schedule.hpp"

namespace lockstep::cuda {

struct LoopPlace {
  int64_t at[2] = {};
  int64_t inner_stride[2] = {};

  // `index` counts the turns of the innermost loop.
  __device__ LoopPlace(const MapLoops& loops, int64_t index) {
#pragma unroll
    for (int axis = MapLoops::max_axes - 1; axis >= 0; --axis) {
      if (axis < loops.axes) {
        const int64_t outer = axis == 0 ? 0 : index / loops.extent[axis];
        for (int side = 0; side < 2; ++side) {
          at[side] += (index - outer * loops.extent[axis]) * loops.stride[side][axis];
          inner_stride[side] =
              axis == loops.axes - 1 ? loops.stride[side][axis] : inner_stride[side];
        }
        index = outer;
      }
    }
  }

  template <int Width>
  __device__ Pack<Width> read(const Floats& from, int side) const {
    if (inner_stride[side] == 1) {
      return load<Width>(from, at[side]);
    }
    Pack<Width> pack;
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      pack[i] = load_one(from, at[side] + i * inner_stride[side]);
    }
    return pack;
  }
};

// An array that is dense along the innermost loop moves in packs, so its rows must be aligned.
inline int loop_width(const MapLoops& loops) {
  const int inner = loops.axes - 1;
  for (const auto& stride : loops.stride) {
    for (int axis = 0; axis < inner; ++axis) {
      if (stride[inner] == 1 && width_for(stride[axis]) == 1) {
        return 1;
      }
    }
  }
  return width_for(loops.extent[inner]);
}

}  // namespace lockstep::cuda
