#include "lockstep/graph/builder.hpp"

#include <algorithm>
#include <utility>

#include "lockstep/core/error.hpp"

namespace lockstep {
namespace {

View sliced(const Shape& shape, int axis, int64_t first, int64_t count, int64_t step) {
  View view = {shape, dense_strides(shape)};
  view.offset = first * view.strides[axis];
  view.shape[axis] = count;
  view.strides[axis] *= step;
  return view;
}

}  // namespace

Builder::Builder(Graph& target, std::string layer_name)
    : graph(target), layer(std::move(layer_name)) {}

ValueId Builder::apply(const Op& op, const std::vector<ValueId>& operands) {
  return graph.apply(op, operands, layer);
}

std::vector<ValueId> Builder::add_node(const Op& op, const std::vector<ValueId>& operands) {
  return graph.add_node(op, operands, layer);
}

ValueId Builder::map(const ElementwiseFunction& function, ValueId a) {
  return apply(Elementwise{function}, {a});
}

ValueId Builder::map(const ElementwiseFunction& function, ValueId a, ValueId b) {
  return apply(Elementwise{function}, {a, b});
}

ValueId Builder::scale(ValueId x, double factor) {
  return factor == 1 ? x : map(Scale{factor}, x);
}

ValueId Builder::cast(ValueId x, DType new_dtype) {
  return new_dtype == dtype(x) ? x : map(Cast{new_dtype}, x);
}

ValueId Builder::indices(ValueId x) {
  return cast(dtype(x) == DType::i64 ? map(Clip{-0x1p30F, 0x1p30F}, x) : x, DType::i32);
}

ValueId Builder::constant(float value, const Shape& shape, DType dtype) {
  return apply(Elementwise{Constant{value, dtype}, shape}, {});
}

ValueId Builder::literal(Tensor tensor) {
  return apply(Literal{std::make_shared<const Tensor>(std::move(tensor))}, {});
}

ValueId Builder::literal(const Shape& shape, const std::vector<float>& values) {
  const std::span<const std::byte> bytes = std::as_bytes(std::span(values));
  return literal({DType::f32, shape, {bytes.begin(), bytes.end()}});
}

ValueId Builder::reshape(ValueId x, Shape new_shape) {
  if (const auto open = std::ranges::find(new_shape, -1); open != new_shape.end()) {
    *open = 1;
    *open = element_count(shape(x)) / std::max<int64_t>(element_count(new_shape), 1);
  }
  return new_shape == shape(x) ? x : apply(Reshape{new_shape}, {x});
}

ValueId Builder::detach(ValueId x) {
  return apply(Reshape{shape(x), true}, {x});
}

ValueId Builder::broadcast(ValueId x, const Shape& new_shape) {
  return new_shape == shape(x) ? x : apply(Elementwise{Copy{}, new_shape}, {x});
}

ValueId Builder::transpose(ValueId x, const std::vector<int>& axes) {
  const TensorType plain = {shape(x)};
  View view;
  std::vector<int> long_axes;
  std::vector<bool> seen(plain.shape.size());
  for (const int named : axes) {
    const int axis = checked_axis(x, named);
    seen[axis] = true;
    view.shape.push_back(plain.shape[axis]);
    view.strides.push_back(plain.strides[axis]);
    if (plain.shape[axis] > 1) {
      long_axes.push_back(axis);
    }
  }
  if (axes.size() != seen.size() || std::ranges::count(seen, false) > 0) {
    refuse("the transposition in layer {} must name each axis of {} once", layer,
           shape_text(plain.shape));
  }
  return std::ranges::is_sorted(long_axes) ? reshape(x, view.shape) : apply(view, {x});
}

ValueId Builder::slice(ValueId x, int axis, int64_t first, int64_t count, int64_t step) {
  axis = checked_axis(x, axis);
  const int64_t extent = shape(x)[axis];
  const int64_t last = first + (count - 1) * step;
  if (count < 1 || step == 0 || std::min(first, last) < 0 || std::max(first, last) >= extent) {
    refuse("layer {} takes {} places from {} on, of an axis of {}", layer, count, first, extent);
  }
  return count == extent && step == 1 ? x : apply(sliced(shape(x), axis, first, count, step), {x});
}

ValueId Builder::pad(ValueId x, int axis, int64_t before, int64_t after) {
  axis = checked_axis(x, axis);
  Shape padded = shape(x);
  padded[axis] += before + after;
  const ViewGrad op = {sliced(padded, axis, before, shape(x)[axis], 1), padded};
  return before == 0 && after == 0 ? x : apply(op, {x});
}

ValueId Builder::concat(const std::vector<ValueId>& parts, int axis) {
  return parts.size() == 1 ? parts[0] : apply(Concat{checked_axis(parts.at(0), axis)}, parts);
}

ValueId Builder::sum(ValueId x, int first_axis, int end_axis) {
  return apply(Sum{first_axis, end_axis}, {x});
}

ValueId Builder::mean(ValueId x, int first_axis, int end_axis) {
  const ValueId total = sum(x, first_axis, end_axis);
  const int64_t terms = element_count(shape(x)) / element_count(shape(total));
  return scale(total, 1 / static_cast<double>(terms));
}

// One Sum for each run of broadcast axes.
ValueId Builder::sum_to(ValueId x, const Shape& new_shape) {
  const Shape full = shape(x);
  const int rank = static_cast<int>(full.size());
  Shape kept = new_shape;
  kept.insert(kept.begin(), full.size() - kept.size(), 1);
  for (int first = 0; first < rank; ++first) {
    if (kept[first] == full[first]) {
      continue;
    }
    int end = first;
    while (end < rank && kept[end] == 1) {
      ++end;
    }
    x = sum(x, first, end);
    first = end;
  }
  return reshape(x, new_shape);
}

ValueId Builder::times_matrix(ValueId x, ValueId matrix, bool transposed) {
  Shape result = shape(x);
  const ValueId rows = reshape(x, {-1, result[checked_axis(x, -1)]});
  const ValueId product = apply(MatMul{.transpose_b = transposed}, {rows, matrix});
  result.back() = shape(product)[1];
  return reshape(product, result);
}

int Builder::checked_axis(ValueId x, int axis) const {
  const int rank = static_cast<int>(shape(x).size());
  if (axis < -rank || axis >= rank) {
    refuse("layer {} names axis {} of a value of shape {}", layer, axis, shape_text(shape(x)));
  }
  return axis < 0 ? axis + rank : axis;
}

ValueId BackwardBuilder::jointly(const Op& op, const std::vector<ValueId>& operands, int i) {
  if (joint_.empty()) {
    joint_ = add_node(op, operands);
  }
  return joint_[i];
}

}  // namespace lockstep
