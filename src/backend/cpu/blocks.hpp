#pragma once

#include "backend/cpu/gemm.hpp"
#include "lockstep/compiler/schedule.hpp"

// Strided arrays, seen as matrices: the two innermost of their loops.

namespace lockstep::cpu {

// Copies {rows, columns} elements into rows that lie `to_stride` apart. A stride of 0 repeats.
void copy_block(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride);

class BlockLoops {
 public:
  explicit BlockLoops(const StridedLoops& loops) : loops_(loops) {}

  int64_t columns() const { return loops_.extent[loops_.axes - 1]; }
  int64_t rows() const { return loops_.axes > 1 ? loops_.extent[loops_.axes - 2] : 1; }

  int64_t blocks() const {
    int64_t count = 1;
    for (int axis = 0; axis < loops_.axes - 2; ++axis) {
      count *= loops_.extent[axis];
    }
    return count;
  }

  // Where one block of an array starts, in elements.
  int64_t start(int array, int64_t block) const {
    int64_t index = loops_.first[array];
    for (int axis = loops_.axes - 3; axis >= 0; --axis) {
      index += block % loops_.extent[axis] * loops_.stride[array][axis];
      block /= loops_.extent[axis];
    }
    return index;
  }

  int64_t row_stride(int array) const {
    return loops_.axes > 1 ? loops_.stride[array][loops_.axes - 2] : 0;
  }
  int64_t column_stride(int array) const { return loops_.stride[array][loops_.axes - 1]; }

 private:
  StridedLoops loops_;
};

}  // namespace lockstep::cpu
