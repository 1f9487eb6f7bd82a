// Ops that reduce or normalise along axes.

#include <cfloat>
#include <cmath>

#include "import/onnx/call.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::importing {
namespace {

// The largest of each row, and its place, from a pool as long as the row.
std::vector<ValueId> pooled_rows(Call& call, const Term& x, const Axes& axes) {
  const Term rows = call.as_rows(x, axes);
  const ValueId maps = call.value(call.reshape(rows, {rows.shape[0], 1, 1, rows.shape[1]}));
  return call.builder.add_node(MaxPool{{{}, {.size = rows.shape[1]}}}, {maps});
}

Term largest(Call& call, const Term& x, const Axes& axes) {
  if (x.known) {
    return call.fold_axes(Maximum{}, x.kind == Kind::truth ? 0 : -INFINITY, x, axes);
  }
  return call.reshape(call.term(pooled_rows(call, x, axes)[0], x.kind),
                      with_ones_at(x.shape, axes));
}

Term smallest(Call& call, const Term& x, const Axes& axes) {
  if (x.kind == Kind::truth) {
    return call.is_zero(largest(call, call.is_zero(x), axes));
  }
  return call.scale(largest(call, call.scale(x, -1), axes), -1);
}

Term total(Call& call, const Term& x, const Axes& axes) {
  return call.sum(x, axes);
}

Term average(Call& call, const Term& x, const Axes& axes) {
  if (x.kind != Kind::real) {
    refuse("it takes the mean of whole numbers; cast them to float first");
  }
  return call.mean(x, axes);
}

Term total_size(Call& call, const Term& x, const Axes& axes) {
  return call.sum(call.map(Abs{}, x), axes);
}

Term total_square(Call& call, const Term& x, const Axes& axes) {
  return call.sum(call.multiply(x, x), axes);
}

// A length of 0 has gradient 0, as in PyTorch.
Term length(Call& call, const Term& x, const Axes& axes) {
  const Term squares = total_square(call, x, axes);
  return call.keep(call.map(Sqrt{}, call.add(squares, call.is_zero(squares))), squares);
}

Term log_of_total(Call& call, const Term& x, const Axes& axes) {
  return call.map(Log{}, call.sum(x, axes));
}

Term log_of_powers(Call& call, const Term& x, const Axes& axes) {
  const Term top = call.detach(call.map(Clip{-FLT_MAX, FLT_MAX}, largest(call, x, axes)));
  return call.add(log_of_total(call, call.map(Exp{}, call.subtract(x, top)), axes), top);
}

Term known_product(Call& call, const Term& x, const Axes& axes) {
  return call.fold_axes(std::multiplies(), 1, x, axes);
}

Term as_keepdims_says(Call& call, const Term& reduced, const Axes& axes) {
  Shape shape = reduced.shape;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    shape.erase(shape.begin() + *axis);
  }
  return call.whole("keepdims", 1) != 0 ? reduced : call.reshape(reduced, shape);
}

using Reduction = Term (*)(Call&, const Term&, const Axes&);

template <Reduction reduce>
Term along_axes(Call& call) {
  const Term& x = call.input(0);
  Axes axes = axes_of(x, call.named_axes(1));
  if (axes.empty() && call.whole("noop_with_empty_axes", 0) == 0) {
    axes = axes_from(0, x.rank());
  }
  return as_keepdims_says(call, reduce(call, x, axes), axes);
}

template <Reduction reduce>
Term over_pixels(Call& call) {
  return reduce(call, call.input(0), axes_from(2, call.input(0).rank()));
}

Term place_of_largest(Call& call, Term x) {
  const int axis = x.axis(call.whole("axis", 0));
  const int64_t last = x.shape[axis] - 1;
  const bool last_wins = call.whole("select_last_index", 0) != 0;
  x = last_wins ? sliced(x, axis, last, last + 1, -1) : x;
  const ValueId choice = pooled_rows(call, x, {axis})[1];
  Term place = call.term(call.builder.apply(Elementwise{Cast{DType::f32}}, {choice}), Kind::whole);
  place = last_wins ? call.shift(call.scale(place, -1), static_cast<double>(last)) : place;
  return as_keepdims_says(call, call.reshape(place, with_ones_at(x.shape, {axis})), {axis});
}

Term unit_length(Call& call) {
  const Term& x = call.input(0);
  const int64_t order = call.whole("p", 2);
  if (order != 1 && order != 2) {
    refuse("its p is {}, not 1 or 2", order);
  }
  const Term norm = (order == 1 ? total_size : length)(call, x, {x.axis(call.whole("axis", -1))});
  return call.divide(x, call.add(norm, call.is_zero(norm)));
}

template <bool logarithm>
Term softmax_rule(Call& call) {
  return softmax(call, call.input(0), call.input(0).axis(call.whole("axis", -1)), logarithm);
}

// Along the last axis. Rows that are broadcast are summed once.
Term known_running_total(Call& call, const Term& rows, bool backward, bool exclusive) {
  const int64_t width = rows.shape.back();
  Shape distinct = compact(rows).shape;
  distinct.back() = width;
  std::vector<double> values = call.values(broadcast(compact(rows), distinct));
  for (int64_t first = 0; first < std::ssize(values); first += width) {
    double sum = 0;
    for (int64_t i = 0; i < width; ++i) {
      double& value = values[first + (backward ? width - 1 - i : i)];
      const double before = sum;
      sum += value;
      value = exclusive ? before : sum;
    }
  }
  return broadcast(known(rows.kind, distinct, std::move(values)), rows.shape);
}

// Of values that are not known, it is a product with a triangular matrix.
Term running_total(Call& call) {
  const Term& x = call.input(0);
  const int axis = x.axis(call.numbers(call.reshape(call.input(1), {1}))[0]);
  const bool backward = call.whole("reverse", 0) != 0;
  const bool exclusive = call.whole("exclusive", 0) != 0;
  const Term rows = moved(x, axis, -1);
  if (x.known) {
    return moved(known_running_total(call, rows, backward, exclusive), -1, axis);
  }
  constexpr int64_t longest = 4096;
  static_assert(longest * longest == onnx_max_constant_elements);
  if (x.shape[axis] > longest) {
    refuse("it sums along {} places, but the limit is {}; split the axis, and sum in two stages",
           count_text(x.shape[axis]), count_text(longest));
  }
  const Term places = counting(call, x.shape[axis]);
  const Term sources = call.unsqueeze(places, 1);
  Term counts = backward ? call.less(places, sources) : call.less(sources, places);
  if (!exclusive) {
    counts = call.add(counts, call.equal(sources, places));
  }
  call.builder.graph.keeps_fp32 = true;
  return moved(call.product(rows, counts), -1, axis);
}

}  // namespace

Term softmax(Call& call, const Term& x, int axis, bool logarithm) {
  return x.size() == 0 ? x : moved(call.apply(Softmax{logarithm}, {moved(x, axis, -1)}), -1, axis);
}

void add_reduction_rules(Rules& rules) {
  rules.add("ReduceSum", 1, along_axes<total>);
  rules.add("ReduceMean", 1, along_axes<average>);
  rules.add("ReduceMax", 1, along_axes<largest>);
  rules.add("ReduceMin", 1, along_axes<smallest>);
  rules.add("ReduceL1", 1, along_axes<total_size>);
  rules.add("ReduceL2", 1, along_axes<length>);
  rules.add("ReduceSumSquare", 1, along_axes<total_square>);
  rules.add("ReduceLogSum", 1, along_axes<log_of_total>);
  rules.add("ReduceLogSumExp", 1, along_axes<log_of_powers>);
  rules.add("ReduceProd", 0, along_axes<known_product>);
  rules.add("GlobalAveragePool", 1, over_pixels<average>);
  rules.add("GlobalMaxPool", 1, over_pixels<largest>);
  rules.add("ArgMax", 0, [](Call& call) { return place_of_largest(call, call.input(0)); });
  rules.add("ArgMin", 0,
            [](Call& call) { return place_of_largest(call, call.scale(call.input(0), -1)); });
  rules.add("CumSum", 1, running_total);
  rules.add("LpNormalization", 1, unit_length);
  rules.add("Softmax", 1, softmax_rule<false>);
  rules.add("LogSoftmax", 1, softmax_rule<true>);
}

}  // namespace lockstep::importing
