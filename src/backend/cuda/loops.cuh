#pragma once

// A thread's position in nested loops over two strided arrays.

#include <algorithm>

#include "backend/cuda/kernel.cuh"
#include "lockstep/compiler/schedule.hpp"

namespace lockstep::cuda {

struct LoopPosition {
  int64_t at[2];
  int64_t inner_stride[2] = {};

  // `index` counts the iterations of the innermost loop.
  __device__ LoopPosition(const StridedLoops& loops, int64_t index)
      : at{loops.first[0], loops.first[1]} {
#pragma unroll
    for (int axis = StridedLoops::max_axes - 1; axis >= 0; --axis) {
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
  __device__ Pack<Width> read(const AnyArray& from, int side) const {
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
inline int loop_width(const StridedLoops& loops) {
  const int inner = loops.axes - 1;
  for (int side = 0; side < 2; ++side) {
    const int64_t* stride = loops.stride[side];
    const auto misaligns = [](int64_t elements) { return elements % wide != 0; };
    if (stride[inner] == 1 &&
        (misaligns(loops.first[side]) || std::any_of(stride, stride + inner, misaligns))) {
      return 1;
    }
  }
  return width_for(loops.extent[inner]);
}

}  // namespace lockstep::cuda
