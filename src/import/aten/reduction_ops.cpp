// Reductions and scans.

#include <algorithm>

#include "import/aten/lines.hpp"
#include "import/aten/picks.hpp"
#include "import/aten/sort_ops.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

// The input of a reduction, and its sorted axes.
struct ReducedInput {
  Proxy x;
  Axes axes;
};

// For a schema that starts with (self, dim). No dim, or an empty list, stands for all axes.
ReducedInput reduced_input(Call& c, const Proxy& self, const Ints& named) {
  const Proxy x = scalar_as_vector(c, self);
  Axes axes = named.empty() ? axes_from(0, x.rank()) : x.axes(named);
  std::ranges::sort(axes);
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  return {x, axes};
}

// A transposed tensor is summed as it lies in memory, which saves a copy.
Proxy sum_in_memory_order(Call& c, const ReducedInput& in) {
  Axes order = axes_from(0, in.x.rank());
  std::ranges::stable_sort(order, std::greater(), [&](int axis) { return in.x.strides[axis]; });
  const Proxy stored = permute(in.x, order);
  if (is_row_major(in.x) || !is_row_major(stored)) {
    return c.sum(in.x, in.axes);
  }
  Axes axes;
  for (int place = 0; place < stored.rank(); ++place) {
    if (std::ranges::binary_search(in.axes, order[place])) {
      axes.push_back(place);
    }
  }
  return unpermute(c.sum(stored, axes), order);
}

double reduced_count(const ReducedInput& in) {
  double count = 1;
  for (const int axis : in.axes) {
    count *= static_cast<double>(in.x.shape[axis]);
  }
  return count;
}

Proxy reduce_sum(Call& c, const ReducedInput& in) {
  return reduced_count(in) == 1 ? in.x : sum_in_memory_order(c, in);
}

// (self, dim). Booleans are counted in fp32 where that is exact, because its kernel is the fastest.
Proxy sum_or_count(Call& c, const Ints& named) {
  const Proxy x = c.tensor(0);
  const bool counts = x.dtype == DType::boolean && x.size() <= (1 << 24);
  return reduce_sum(c, reduced_input(c, c.cast(x, counts ? DType::f32 : c.dtype()), named));
}

Proxy reduce_mean(Call& c, const ReducedInput& in) {
  const Proxy total = c.cast(reduce_sum(c, in), DType::f32);
  const double count = reduced_count(in);
  return total.constant ? c.divide(total, scalar(count)) : c.scale(total, 1 / count);
}

// An empty line gives 1, but 0 as a maximum. Only prod, all and any accept one.
Proxy reduce_by(Call& c, Combine how, const ReducedInput& in) {
  if (in.x.size() == 0) {
    return broadcast(scalar(how == Combine::maximum ? 0 : 1), with_ones_at(in.x.shape, in.axes));
  }
  if (in.x.constant == nullptr) {
    return reduce_with_places(c, how, in.x, in.axes)[0];
  }
  const double furthest = how == Combine::maximum ? -HUGE_VAL : HUGE_VAL;
  return c.fold_axes([how](double a, double b) { return combined(how, a, b); },
                     how == Combine::multiply ? 1 : furthest, in.x, in.axes);
}

// The overloads without a dim have another argument in its place, or none.
enum class Over { dims, everything };

Lowering reduction_of(const std::function<Proxy(Call&, const ReducedInput&)>& reduce, Over over) {
  return [=](Call& c) {
    const Ints named = over == Over::dims ? c.ints(1) : Ints();
    return reduce(c, reduced_input(c, c.operand(0), named));
  };
}

Lowering reduction_by(Combine how, Over over) {
  return reduction_of([how](Call& c, const ReducedInput& in) { return reduce_by(c, how, in); },
                      over);
}

// any and all: (self, dim). For these two an empty list stands for no axis.
Lowering truth_reduction(Combine how) {
  return [how](Call& c) {
    const Proxy truths = c.cast(c.tensor(0), DType::boolean);
    const Ints named = c.ints(1);
    return c.has(1) && named.empty() ? truths : reduce_by(c, how, reduced_input(c, truths, named));
  };
}

// (self, dim) -> values, places
Results extreme_and_place(Call& c, Combine how) {
  const ReducedInput in = reduced_input(c, c.tensor(0), c.ints(1));
  return reduce_with_places(c, how, in.x, in.axes);
}

// (self, dim, correction) -> variance, mean
Results variance_and_mean(Call& c) {
  const FullPrecisionScope fp32(c);
  const ReducedInput in = reduced_input(c, c.operand(0), c.ints(1));
  const Proxy mean = reduce_mean(c, in);
  const Proxy centred = c.subtract(in.x, mean);
  const Proxy squares = c.multiply(centred, centred);
  const double degrees = std::max(reduced_count(in) - (c.has(2) ? c.number(2) : 1), 0.0);
  const Proxy variance = c.divide(reduce_sum(c, {squares, in.axes}), scalar(degrees));
  return {variance, mean};
}

// (self, dim)
Proxy running(Call& c, Combine how) {
  const Proxy x = scalar_as_vector(c, c.operand(0));
  return scan_along(c, how, x, x.axis(c.integer(1)));
}

// (self, dim) -> values, places. Of equal elements, cummax and cummin name the last.
Results running_extreme(Call& c, Combine how) {
  const Proxy x = scalar_as_vector(c, c.operand(0));
  const int axis = x.axis(c.integer(1));
  const Proxy best = scan_along(c, how, x, axis);
  const Proxy is_nan = c.not_equal(x, x);
  const Proxy is_best = c.maximum(c.equal(x, best), is_nan);
  const Proxy own = counting_index(c, x.shape[axis], x.rank() - 1 - axis);
  const Proxy places = scan_along(c, Combine::maximum, c.keep_where(own, is_best), axis);
  return {best, places};
}

}  // namespace

Lowerings reduction_lowerings() {
  using enum Combine;
  Lowerings all = {
      {"sum.dim_IntList", [](Call& c) { return sum_or_count(c, c.ints(1)); }},
      {"sum.default", [](Call& c) { return sum_or_count(c, {}); }},
      {"mean.dim", reduction_of(reduce_mean, Over::dims)},
      {"mean.default", reduction_of(reduce_mean, Over::everything)},
      {"prod.dim_int", reduction_by(multiply, Over::dims)},
      {"prod.default", reduction_by(multiply, Over::everything)},
      {"amax", reduction_by(maximum, Over::dims)},
      {"amin", reduction_by(minimum, Over::dims)},
      {"max.default", reduction_by(maximum, Over::everything)},
      {"min.default", reduction_by(minimum, Over::everything)},
      {"max.dim", [](Call& c) { return extreme_and_place(c, maximum); }},
      {"min.dim", [](Call& c) { return extreme_and_place(c, minimum); }},
      {"argmax", [](Call& c) { return extreme_and_place(c, maximum)[1]; }},
      {"argmin", [](Call& c) { return extreme_and_place(c, minimum)[1]; }},
      {"any", truth_reduction(maximum)},
      {"all", truth_reduction(minimum)},
      {"_is_any_true", truth_reduction(maximum)},
      {"_is_all_true", truth_reduction(minimum)},
      {"var.correction", variance_and_mean},
      {"var_mean.correction", variance_and_mean},
      {"cumsum", [](Call& c) { return running(c, add); }},
      {"cumprod", [](Call& c) { return running(c, multiply); }},
      {"cummax", [](Call& c) { return running_extreme(c, maximum); }},
      {"cummin", [](Call& c) { return running_extreme(c, minimum); }},
  };
  all.merge(sort_lowerings());
  return all;
}

}  // namespace lockstep::aten
