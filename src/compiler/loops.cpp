#include "lockstep/compiler/schedule.hpp"

#include "lockstep/core/error.hpp"

namespace lockstep {
namespace {

// One for each axis of a result with `rank` axes; 0 where the operand is broadcast.
Strides broadcast_strides(const Operand& operand, size_t rank) {
  Strides strides(rank - operand.shape.size());
  for (size_t axis = 0; axis < operand.shape.size(); ++axis) {
    strides.push_back(operand.shape[axis] == 1 ? 0 : operand.strides[axis]);
  }
  return strides;
}

StridedLoops merged_loops(const Shape& shape, const std::vector<int>& axes,
                          const Strides (&strides)[2], const std::string& layer) {
  StridedLoops loops;
  for (const int axis : axes) {
    const int64_t extent = shape[axis];
    if (extent == 1) {
      continue;
    }
    const int last = loops.axes - 1;
    const bool merges = last >= 0 && loops.stride[0][last] == strides[0][axis] * extent &&
                        loops.stride[1][last] == strides[1][axis] * extent;
    if (!merges && loops.axes == StridedLoops::max_axes) {
      refuse("layer {} steps through more than {} axes", layer, StridedLoops::max_axes);
    }
    const int at = merges ? last : loops.axes++;
    loops.extent[at] = merges ? loops.extent[at] * extent : extent;
    loops.stride[0][at] = strides[0][axis];
    loops.stride[1][at] = strides[1][axis];
  }
  if (loops.axes == 0) {
    loops.extent[loops.axes++] = 1;
  }
  return loops;
}

}  // namespace

StridedLoops elementwise_loops(const Instruction& instruction) {
  const Operand& y = instruction.outputs[0];
  const size_t rank = y.shape.size();
  Strides strides[2] = {Strides(rank), Strides(rank)};
  for (size_t i = 0; i < instruction.inputs.size(); ++i) {
    strides[i] = broadcast_strides(instruction.inputs[i], rank);
  }
  StridedLoops loops =
      merged_loops(y.shape, axes_in_memory(rank, y.format()), strides, instruction.layer);
  for (size_t i = 0; i < instruction.inputs.size(); ++i) {
    loops.first[i] = instruction.inputs[i].first;
  }
  return loops;
}

StridedLoops view_loops(const View& view, const std::string& layer) {
  const std::vector<int> axes = axes_in_memory(view.shape.size(), MemoryFormat::row_major);
  StridedLoops loops =
      merged_loops(view.shape, axes, {view.strides, dense_strides(view.shape)}, layer);
  loops.first[0] = view.offset;
  return loops;
}

}  // namespace lockstep
