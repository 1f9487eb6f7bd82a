// Ops that reduce or normalise along axes.

#include <cfloat>
#include <cmath>

#include "import/onnx/node_context.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::importing {
namespace {

// The maximum of each row and its index, from a pool as long as the row. Pools take only floats.
std::vector<ValueId> pooled_rows(NodeContext& ctx, const Proxy& x, const Axes& axes) {
  const Proxy rows = ctx.as_rows(ctx.cast(x, DType::f32), axes);
  const ValueId maps = ctx.value(ctx.reshape(rows, {rows.shape[0], 1, 1, rows.shape[1]}));
  return ctx.builder.add_node(MaxPool{{{}, {.size = rows.shape[1]}}}, {maps});
}

// Compares the two halves of each row until one value is left. The halves of an odd row overlap.
Proxy integer_maxima(NodeContext& ctx, Proxy rows) {
  while (rows.shape[1] > 1) {
    const int64_t half = (rows.shape[1] + 1) / 2;
    rows = ctx.maximum(sliced(rows, 1, 0, half), sliced(rows, 1, rows.shape[1] - half, half));
  }
  return rows;
}

Proxy reduce_max(NodeContext& ctx, const Proxy& x, const Axes& axes) {
  if (x.constant) {
    return ctx.fold_axes(Maximum{}, x.dtype == DType::boolean ? 0 : -INFINITY, x, axes);
  }
  const Proxy maxima = is_wide_integer(x.dtype)
                           ? integer_maxima(ctx, ctx.as_rows(x, axes))
                           : ctx.cast(ctx.proxy(pooled_rows(ctx, x, axes)[0]), x.dtype);
  return ctx.reshape(maxima, with_ones_at(x.shape, axes));
}

// Reverses the order of the values. Narrow integers are widened, or they would wrap around.
Proxy negated(NodeContext& ctx, const Proxy& x) {
  return ctx.scale(ctx.cast(x, std::max(x.dtype, DType::i64)), -1);
}

Proxy reduce_min(NodeContext& ctx, const Proxy& x, const Axes& axes) {
  if (x.dtype == DType::boolean) {
    return ctx.is_zero(reduce_max(ctx, ctx.is_zero(x), axes));
  }
  return ctx.cast(negated(ctx, reduce_max(ctx, negated(ctx, x), axes)), x.dtype);
}

Proxy reduce_sum(NodeContext& ctx, const Proxy& x, const Axes& axes) {
  return ctx.sum(x, axes);
}

Proxy reduce_mean(NodeContext& ctx, const Proxy& x, const Axes& axes) {
  if (x.dtype != DType::f32) {
    refuse("it takes the mean of whole numbers; cast them to float first");
  }
  return ctx.mean(x, axes);
}

Proxy l1_norm(NodeContext& ctx, const Proxy& x, const Axes& axes) {
  return ctx.sum(ctx.map(Abs{}, x), axes);
}

Proxy sum_of_squares(NodeContext& ctx, const Proxy& x, const Axes& axes) {
  return ctx.sum(ctx.multiply(x, x), axes);
}

// A norm of 0 has gradient 0, as in PyTorch.
Proxy l2_norm(NodeContext& ctx, const Proxy& x, const Axes& axes) {
  const Proxy squares = sum_of_squares(ctx, x, axes);
  return ctx.keep_where(ctx.map(Sqrt{}, ctx.add(squares, ctx.is_zero(squares))), squares);
}

Proxy log_sum(NodeContext& ctx, const Proxy& x, const Axes& axes) {
  return ctx.map(Log{}, ctx.sum(x, axes));
}

Proxy log_sum_exp(NodeContext& ctx, const Proxy& x, const Axes& axes) {
  const Proxy top = ctx.detach(ctx.map(Clip{-FLT_MAX, FLT_MAX}, reduce_max(ctx, x, axes)));
  return ctx.add(log_sum(ctx, ctx.map(Exp{}, ctx.subtract(x, top)), axes), top);
}

Proxy reduce_prod(NodeContext& ctx, const Proxy& x, const Axes& axes) {
  return ctx.fold_axes(std::multiplies(), 1, x, axes);
}

Proxy apply_keepdims(NodeContext& ctx, const Proxy& reduced, const Axes& axes) {
  Shape shape = reduced.shape;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    shape.erase(shape.begin() + *axis);
  }
  return ctx.get_int("keepdims", 1) != 0 ? reduced : ctx.reshape(reduced, shape);
}

using Reduction = Proxy (*)(NodeContext&, const Proxy&, const Axes&);

template <Reduction reduce>
Proxy along_axes(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  Axes axes = axes_of(x, ctx.named_axes(1));
  if (axes.empty() && ctx.get_int("noop_with_empty_axes", 0) == 0) {
    axes = axes_from(0, x.rank());
  }
  return apply_keepdims(ctx, ctx.cast(reduce(ctx, x, axes), x.dtype), axes);
}

template <Reduction reduce>
Proxy global_pool(NodeContext& ctx) {
  return reduce(ctx, ctx.input(0), axes_from(2, ctx.input(0).rank()));
}

Proxy argmax(NodeContext& ctx, Proxy x) {
  const int axis = x.axis(ctx.get_int("axis", 0));
  const int64_t last = x.shape[axis] - 1;
  const bool last_wins = ctx.get_int("select_last_index", 0) != 0;
  x = last_wins ? sliced(x, axis, last, last + 1, -1) : x;
  x = is_wide_integer(x.dtype) ? ctx.equal(x, reduce_max(ctx, x, {axis})) : x;
  const ValueId choice = pooled_rows(ctx, x, {axis})[1];
  Proxy position = ctx.cast(ctx.proxy(choice), DType::i64);
  position = last_wins ? ctx.shift(ctx.scale(position, -1), static_cast<double>(last)) : position;
  return apply_keepdims(ctx, ctx.reshape(position, with_ones_at(x.shape, {axis})), {axis});
}

Proxy lp_normalize(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const int64_t order = ctx.get_int("p", 2);
  if (order != 1 && order != 2) {
    refuse("its p is {}, not 1 or 2", order);
  }
  const Proxy norm = (order == 1 ? l1_norm : l2_norm)(ctx, x, {x.axis(ctx.get_int("axis", -1))});
  return ctx.divide(x, ctx.add(norm, ctx.is_zero(norm)));
}

template <bool logarithm>
Proxy softmax_op(NodeContext& ctx) {
  return softmax(ctx, ctx.input(0), ctx.input(0).axis(ctx.get_int("axis", -1)), logarithm);
}

// Along the last axis. Rows that are broadcast are summed once.
Proxy fold_cumsum(NodeContext& ctx, const Proxy& rows, bool backward, bool exclusive) {
  const int64_t width = rows.shape.back();
  const Shape distinct = with_extent(unbroadcast(rows).shape, rows.rank() - 1, width);
  std::vector<double> values = ctx.values(broadcast(unbroadcast(rows), distinct));
  for (int64_t first = 0; first < std::ssize(values); first += width) {
    double sum = 0;
    for (int64_t i = 0; i < width; ++i) {
      double& value = values[first + (backward ? width - 1 - i : i)];
      const double before = sum;
      sum += value;
      value = exclusive ? before : sum;
    }
  }
  return broadcast(make_constant(rows.dtype, distinct, std::move(values)), rows.shape);
}

// The scan of Hillis and Steele along the last axis: each round doubles the length of the sums.
Proxy integer_cumsum(NodeContext& ctx, Proxy rows, bool backward, bool exclusive) {
  const auto shifted = [&](int64_t places) {
    const int64_t before = backward ? -places : places;
    return ctx.pad(rows, rows.rank() - 1, before, -before, scalar(0));
  };
  for (int64_t places = 1; places < rows.shape.back(); places *= 2) {
    rows = ctx.add(rows, shifted(places));
  }
  return exclusive ? shifted(1) : rows;
}

// Of computed floats, it is a product with a triangular matrix.
Proxy cumsum(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const int axis = x.axis(ctx.int_item(1));
  const bool backward = ctx.get_int("reverse", 0) != 0;
  const bool exclusive = ctx.get_int("exclusive", 0) != 0;
  const Proxy rows = movedim(x, axis, -1);
  if (x.constant) {
    return movedim(fold_cumsum(ctx, rows, backward, exclusive), -1, axis);
  }
  if (is_integer(x.dtype)) {
    return movedim(integer_cumsum(ctx, rows, backward, exclusive), -1, axis);
  }
  constexpr int64_t longest = 4096;
  static_assert(longest * longest == onnx_max_constant_elements);
  if (x.shape[axis] > longest) {
    refuse("it sums along {} places, but the limit is {}; split the axis, and sum in two stages",
           count_text(x.shape[axis]), count_text(longest));
  }
  const Proxy indices = ctx.arange(x.shape[axis]);
  const Proxy sources = ctx.unsqueeze(indices, 1);
  const Proxy& low = backward ? indices : sources;
  const Proxy& high = backward ? sources : indices;
  const Proxy counts = exclusive ? ctx.less(low, high) : ctx.less_equal(low, high);
  ctx.builder.graph.keeps_fp32 = true;
  return movedim(ctx.matmul(rows, counts), -1, axis);
}

}  // namespace

Proxy softmax(NodeContext& ctx, const Proxy& x, int axis, bool logarithm) {
  return x.size() == 0 ? x
                       : movedim(ctx.apply(Softmax{logarithm}, {movedim(x, axis, -1)}), -1, axis);
}

Converters reduction_converters() {
  return {
      {"ReduceSum", {1, along_axes<reduce_sum>}},
      {"ReduceMean", {1, along_axes<reduce_mean>}},
      {"ReduceMax", {1, along_axes<reduce_max>}},
      {"ReduceMin", {1, along_axes<reduce_min>}},
      {"ReduceL1", {1, along_axes<l1_norm>}},
      {"ReduceL2", {1, along_axes<l2_norm>}},
      {"ReduceSumSquare", {1, along_axes<sum_of_squares>}},
      {"ReduceLogSum", {1, along_axes<log_sum>}},
      {"ReduceLogSumExp", {1, along_axes<log_sum_exp>}},
      {"ReduceProd", {0, along_axes<reduce_prod>}},
      {"GlobalAveragePool", {1, global_pool<reduce_mean>}},
      {"GlobalMaxPool", {1, global_pool<reduce_max>}},
      {"ArgMax", {0, [](NodeContext& ctx) { return argmax(ctx, ctx.input(0)); }}},
      {"ArgMin", {0, [](NodeContext& ctx) { return argmax(ctx, negated(ctx, ctx.input(0))); }}},
      {"CumSum", {1, cumsum}},
      {"LpNormalization", {1, lp_normalize}},
      {"Softmax", {1, softmax_op<false>}},
      {"LogSoftmax", {1, softmax_op<true>}},
  };
}

}  // namespace lockstep::importing
