#include "lockstep/graph/tensor_type.hpp"

#include <algorithm>
#include <numeric>

namespace lockstep {

std::vector<int> axes_in_memory(size_t rank, MemoryFormat format) {
  if (format == MemoryFormat::channels_last) {
    return {0, 2, 3, 1};
  }
  std::vector<int> axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Strides dense_strides(const Shape& shape, MemoryFormat format) {
  const std::vector<int> axes = axes_in_memory(shape.size(), format);
  Strides strides(shape.size());
  int64_t stride = 1;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    strides[*axis] = stride;
    stride *= shape[*axis];
  }
  return strides;
}

int64_t strided_index(const Shape& shape, const Strides& strides, int64_t i) {
  int64_t index = 0;
  for (int64_t axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    index += i % shape[axis] * strides[axis];
    i /= shape[axis];
  }
  return index;
}

int64_t TensorType::bytes() const {
  int64_t last = first;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    last += (shape[axis] - 1) * std::max<int64_t>(strides[axis], 0);
  }
  return (last + 1) * byte_size(dtype);
}

bool TensorType::is_dense(MemoryFormat format) const {
  if (first != 0 || (format == MemoryFormat::channels_last && shape.size() != 4)) {
    return false;
  }
  const Strides dense = dense_strides(shape, format);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != dense[axis]) {
      return false;
    }
  }
  return true;
}

MemoryFormat TensorType::format() const {
  return is_dense(MemoryFormat::row_major) ? MemoryFormat::row_major : MemoryFormat::channels_last;
}

}  // namespace lockstep
