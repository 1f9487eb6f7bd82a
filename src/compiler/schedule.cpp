#include "lockstep/compiler/schedule.hpp"

#include <numeric>

#include "compiler/passes.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep {
namespace {

// From the outermost in memory to the innermost.
std::vector<int> axes_in_memory(const Operand& operand) {
  if (operand.order == Order::channels_last) {
    return {0, 2, 3, 1};
  }
  std::vector<int> axes(operand.shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

// One for each axis of a result with `rank` axes; 0 where the operand is broadcast.
std::vector<int64_t> broadcast_strides(const Operand& operand, size_t rank) {
  std::vector<int64_t> strides(rank);
  const size_t missing = rank - operand.shape.size();
  int64_t stride = operand.size();
  for (const int axis : axes_in_memory(operand)) {
    stride /= operand.shape[axis];
    strides[missing + axis] = operand.shape[axis] == 1 ? 0 : stride;
  }
  return strides;
}

MapLoops merged_loops(const Shape& shape, const std::vector<int>& axes,
                      const std::vector<int64_t> (&strides)[2], const std::string& layer) {
  MapLoops loops;
  for (const int axis : axes) {
    const int64_t extent = shape[axis];
    if (extent == 1) {
      continue;
    }
    const int last = loops.axes - 1;
    const bool merges = last >= 0 && loops.stride[0][last] == strides[0][axis] * extent &&
                        loops.stride[1][last] == strides[1][axis] * extent;
    if (!merges && loops.axes == MapLoops::max_axes) {
      refuse("layer {} steps through more than {} axes", layer, MapLoops::max_axes);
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

Schedule lower(Graph graph, const Abilities& abilities) {
  fuse_norms(graph, abilities);
  choose_formats(graph);
  fuse_products(graph, abilities);
  const std::vector<Order> orders = choose_orders(graph);
  return plan_memory(graph, orders, abilities);
}

MapLoops map_loops(const Instruction& map) {
  const Operand& output = map.outputs[0];
  const size_t rank = output.shape.size();
  std::vector<int64_t> strides[2];
  for (size_t i = 0; i < 2; ++i) {
    strides[i] =
        i < map.inputs.size() ? broadcast_strides(map.inputs[i], rank) : std::vector<int64_t>(rank);
  }

  return merged_loops(output.shape, axes_in_memory(output), strides, map.layer);
}

MapLoops strided_loops(const Strided& copy, const std::string& layer) {
  const std::vector<int64_t> strides[2] = {copy.strides, std::vector<int64_t>(copy.shape.size())};
  return merged_loops(copy.shape, axes_in_memory({copy.shape}), strides, layer);
}

std::array<int64_t, 3> sum_extents(const Sum& sum, const Shape& shape) {
  const auto first = shape.begin() + sum.first_axis;
  const auto end = shape.begin() + sum.end_axis;
  return {element_count({shape.begin(), first}), element_count({first, end}),
          element_count({end, shape.end()})};
}

}  // namespace lockstep
