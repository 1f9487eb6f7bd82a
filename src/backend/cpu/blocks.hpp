#pragma once

#include "backend/cpu/gemm.hpp"
#include "lockstep/compiler/schedule.hpp"

// Strided arrays, seen as matrices: the two innermost of their loops.

namespace lockstep::cpu {

// Copies {rows, columns} elements into rows that lie `to_stride` apart. A stride of 0 repeats.
void copy_block(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride);

class BlockLoops {
 public:
  explicit BlockLoops(const MapLoops& loops) : loops_(loops) {}

  int64_t columns() const { return loops_.extent[loops_.axes - 1]; }
  int64_t rows() const { return loops_.axes > 1 ? loops_.extent[loops_.axes - 2] : 1; }

  int64_t blocks() const {
    int64_t count = 1;
    for (int axis = 0; axis < loops_.axes - 2; ++axis) {
      count *= loops_.extent[axis];
    }
    return count;
  }

  // One block of the input that starts at `data`.
  Matrix block(int input, const float* data, int64_t index) const {
    const int64_t* strides = loops_.stride[input];
    for (int axis = loops_.axes - 3; axis >= 0; --axis) {
      data += index % loops_.extent[axis] * strides[axis];
      index /= loops_.extent[axis];
    }
    return {data, loops_.axes > 1 ? strides[loops_.axes - 2] : 0, strides[loops_.axes - 1]};
  }

 private:
  MapLoops loops_;
};

}  // namespace lockstep::cpu
