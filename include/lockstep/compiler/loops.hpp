#pragma once

#include "lockstep/compiler/schedule.hpp"

namespace lockstep {

// Nested loops over two strided arrays, with the axes merged where possible.
struct StridedLoops {
  static constexpr int max_axes = 6;
  int axes = 0;  // at least 1; the last is the innermost
  int64_t extent[max_axes] = {};
  int64_t stride[2][max_axes] = {};  // of each array, in elements; 0 where it is broadcast
  int64_t first[2] = {};
};

// Over the inputs of an Elementwise, in its output's memory order.
StridedLoops elementwise_loops(const Instruction& instruction);

// Over a view in row-major order. Array 0 is the viewed one, and array 1 is dense.
StridedLoops view_loops(const View& view, const std::string& layer);

}  // namespace lockstep
