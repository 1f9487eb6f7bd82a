#include <algorithm>
#include <utility>

#include "import/onnx/terms.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::importing {
namespace {

constexpr int64_t max_folded_elements = int64_t{1} << 29;

// The distance between known places, if it is always the same and not 0.
std::optional<int64_t> even_step(const std::vector<double>& places) {
  const double step = places.size() > 1 ? places[1] - places[0] : 1;
  const auto differs = [&](double a, double b) { return b - a != step; };
  if (step == 0 || std::ranges::adjacent_find(places, differs) != places.end()) {
    return std::nullopt;
  }
  return static_cast<int64_t>(step);
}

}  // namespace

// ---- Between terms and the graph

Term Algebra::term(ValueId value, Kind kind) const {
  const Shape shape = builder.shape(value);
  check_shape(shape);
  return {.kind = kind, .shape = shape, .strides = dense_strides(shape), .base = value};
}

bool Algebra::is_dense(const Term& x) const {
  return x.base != no_value && is_row_major(x) && x.size() == element_count(builder.shape(x.base));
}

ValueId Algebra::value(const Term& x) {
  if (x.size() == 0) {
    refuse("it computes on an empty value, of shape {}", shape_text(x.shape));
  }
  if (const std::optional<double> only = uniform(x)) {
    return builder.constant(static_cast<float>(*only), x.shape);
  }
  const Term distinct = compact(x);
  if (x.known) {
    const std::vector<double> wide = values(distinct);
    return builder.broadcast(builder.literal(distinct.shape, {wide.begin(), wide.end()}), x.shape);
  }
  const auto [copy, is_new] = copies_.try_emplace({x.base, x.shape, x.strides, x.offset});
  if (is_new) {
    const View strided = {distinct.shape, distinct.strides, distinct.offset};
    copy->second = builder.broadcast(is_dense(distinct) ? builder.reshape(x.base, distinct.shape)
                                                        : builder.apply(strided, {x.base}),
                                     x.shape);
    sources_.try_emplace(copy->second, x);
  }
  return copy->second;
}

Term Algebra::before_copy(const Term& x) const {
  const auto found = sources_.find(x.base);
  if (found == sources_.end() || found->second.rank() != x.rank() || x.offset != 0) {
    return x;
  }
  const Term copy = term(x.base);
  Axes left = axes_from(0, x.rank());
  Axes order;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const auto same = std::ranges::find_if(left, [&](int own) {
      return copy.shape[own] == x.shape[axis] &&
             (x.shape[axis] == 1 || copy.strides[own] == x.strides[axis]);
    });
    if (same == left.end()) {
      return x;
    }
    order.push_back(*same);
    left.erase(same);
  }
  return transposed(found->second, order);
}

ValueId Algebra::indices(const Term& x) {
  return builder.apply(Elementwise{Cast{DType::i32}}, {value(x)});
}

Term Algebra::apply(const Op& op, const std::vector<Term>& operands) {
  std::vector<ValueId> ids(operands.size());
  std::ranges::transform(operands, ids.begin(), [&](const Term& x) { return value(x); });
  return term(builder.apply(op, ids), operands.empty() ? Kind::real : operands[0].kind);
}

void Algebra::spend(int64_t elements) {
  folded_ += std::min(elements, max_folded_elements);
  if (elements > onnx_max_constant_elements || folded_ > max_folded_elements) {
    refuse(
        "its constants are past the limit of {} elements each and {} in all. What is computed "
        "from shapes alone counts too, so shorter axes or a smaller --grain may help",
        count_text(onnx_max_constant_elements), count_text(max_folded_elements));
  }
}

std::vector<double> Algebra::values(const Term& x) {
  if (x.known == nullptr) {
    refuse("it needs a constant where it has a value that depends on the data or the weights");
  }
  spend(x.size());
  std::vector<double> all(x.size());
  Numbers place(x.rank());
  int64_t at = x.offset;
  for (double& element : all) {
    element = (*x.known)[at];
    for (int axis = x.rank() - 1; axis >= 0; --axis) {
      at += x.strides[axis];
      if (++place[axis] < x.shape[axis]) {
        break;
      }
      at -= x.strides[axis] * std::exchange(place[axis], 0);
    }
  }
  return all;
}

// ---- Copies

Term Algebra::reshape(const Term& x, Shape shape) {
  const auto open = std::ranges::find(shape, -1);
  if (open != shape.end()) {
    *open = 1;
    check_shape(shape);
    *open = x.size() / std::max<int64_t>(element_count(shape), 1);
  }
  check_shape(shape);
  if (element_count(shape) != x.size()) {
    refuse("it cannot reshape {} to {}", shape_text(x.shape), shape_text(shape));
  }
  if (const std::optional<Term> same = reshaped_view(x, shape)) {
    return *same;
  }
  return x.known ? known(x.kind, shape, values(x)) : reshape(term(value(x), x.kind), shape);
}

Term Algebra::unsqueeze(const Term& x, int axis) {
  Shape shape = x.shape;
  shape.insert(shape.begin() + axis, 1);
  return reshape(x, shape);
}

Term Algebra::detach(const Term& x) {
  return x.known ? x : term(builder.detach(value(x)), x.kind);
}

Term Algebra::concat(const std::vector<Term>& parts, int64_t named_axis) {
  std::vector<Term> filled = parts;
  std::erase_if(filled, [](const Term& part) { return part.size() == 0; });
  if (filled.size() <= 1) {
    return filled.empty() ? parts[0] : filled[0];
  }
  const int axis = filled[0].axis(named_axis);
  if (!std::ranges::all_of(filled, [](const Term& part) { return part.known != nullptr; })) {
    return apply(Concat{axis}, filled);
  }
  Shape shape = moved(filled[0], axis, 0).shape;
  shape[0] = 0;
  std::vector<double> all;
  for (const Term& part : filled) {
    const Term front = moved(part, axis, 0);
    if (with_ones_at(front.shape, {0}) != with_ones_at(shape, {0})) {
      refuse("it cannot join {} and {}", shape_text(filled[0].shape), shape_text(part.shape));
    }
    shape[0] += front.shape[0];
    const std::vector<double> some = values(front);
    all.insert(all.end(), some.begin(), some.end());
    spend(std::ssize(all));
  }
  return moved(known(filled[0].kind, shape, std::move(all)), 0, axis);
}

Term Algebra::take(const Term& x, int axis, const Term& places) {
  Shape shape = x.shape;
  shape.insert(shape.erase(shape.begin() + axis), places.shape.begin(), places.shape.end());
  check_shape(shape);
  const std::vector<double> listed = places.known ? values(places) : std::vector<double>();
  for (const double place : listed) {
    if (!(place >= 0 && place < static_cast<double>(x.shape[axis]))) {
      refuse("it takes place {} of an axis of {}", place, x.shape[axis]);
    }
  }
  if (element_count(shape) == 0) {
    return known(x.kind, shape, {});
  }
  if (const std::optional<int64_t> step = even_step(listed); step && places.known) {
    return reshape(sliced(x, axis, static_cast<int64_t>(listed[0]), places.size(), *step), shape);
  }
  const Term table = moved(x, axis, 0);
  Shape rows_shape = table.shape;
  rows_shape[0] = places.size();
  Term rows;
  if (x.known && places.known) {
    spend(element_count(shape));
    const std::vector<double> all = values(table);
    const int64_t width = table.size() / table.shape[0];
    std::vector<double> taken;
    for (const double place : listed) {
      const auto row = all.begin() + static_cast<int64_t>(place) * width;
      taken.insert(taken.end(), row, row + width);
    }
    rows = known(x.kind, rows_shape, std::move(taken));
  } else {
    const ValueId source = value(table);
    rows = term(builder.apply(Gather{}, {source, indices(reshape(places, {-1}))}), x.kind);
  }
  return reshape(moved(rows, 0, axis), shape);
}

Term Algebra::pad(const Term& x, int axis, int64_t before, int64_t after, const Term& fill) {
  const auto border = [&](int64_t count) {
    Shape shape = x.shape;
    shape[axis] = std::max<int64_t>(count, 0);
    return broadcast(with_kind(fill, x.kind), shape);
  };
  const Term padded = concat({border(before), x, border(after)}, axis);
  const int64_t count = before + x.shape[axis] + after;
  return sliced(padded, axis, std::max<int64_t>(-before, 0), count);
}

// ---- DType by element. What is broadcast is computed once.

Term Algebra::fold(const Function& function, const Term& a, const Term& b, Kind kind) {
  const Shape distinct = broadcast_shape(compact(a).shape, compact(b).shape);
  std::vector<double> results = values(broadcast(compact(a), distinct));
  if (const std::optional<double> only = uniform(b)) {
    std::ranges::transform(results, results.begin(), [&](double x) { return function(x, *only); });
  } else {
    std::ranges::transform(results, values(broadcast(compact(b), distinct)), results.begin(),
                           function);
  }
  return broadcast(known(kind, distinct, std::move(results)), broadcast_shape(a.shape, b.shape));
}

Term Algebra::map(const ElementwiseFunction& function, const Term& a) {
  return map(function, a, number(0), a.kind);
}

Term Algebra::map(const ElementwiseFunction& function, const Term& a, const Term& b, Kind kind) {
  const Shape shape = broadcast_shape(a.shape, b.shape);
  if (element_count(shape) == 0) {
    return known(kind, shape, {});
  }
  if (a.known && b.known) {
    return fold(std::visit(
                    [](auto own) {
                      return Function([own](double x, double y) { return evaluate(own, x, y); });
                    },
                    function),
                a, b, kind);
  }
  Term x = compact(a);
  Term y = compact(b);
  const Shape distinct = broadcast_shape(x.shape, y.shape);
  // An activation or a bias follows its product directly, so that lower() can fold it in.
  if (is_dense(x) && x.size() == element_count(distinct)) {
    const Term whole = term(x.base);
    const bool is_bias = y.size() == 1 || (y.size() == y.shape.back() && x.size() > 1 &&
                                           whole.shape.back() == y.size());
    x = is_bias ? whole : x;
    y = is_bias ? reshape(y, y.size() == 1 ? Shape{} : Shape{-1}) : y;
  }
  const bool is_unary = Elementwise{function}.info().arity == 1;
  const bool kept_fp32 = builder.graph.keeps_fp32;
  builder.graph.keeps_fp32 = kept_fp32 || kind == Kind::whole;
  std::vector<ValueId> operands = {value(x)};
  if (!is_unary) {
    const bool masks = std::holds_alternative<KeepWhere>(function);
    operands.push_back(builder.cast(value(y), masks ? DType::boolean : DType::f32));
  }
  const Term result =
      term(builder.cast(builder.apply(Elementwise{function}, operands), DType::f32));
  builder.graph.keeps_fp32 = kept_fp32;
  return broadcast(reshape(with_kind(result, kind), distinct), shape);
}

Term Algebra::add(const Term& a, const Term& b) {
  if (b.known == nullptr && (a.known != nullptr || a.size() < b.size())) {
    return with_kind(add(b, a), a.kind);
  }
  const std::optional<double> amount = uniform(b);
  if (!amount) {
    return map(Add{}, a, b, a.kind);
  }
  return broadcast(*amount == 0 ? a : map(Shift{*amount}, a), broadcast_shape(a.shape, b.shape));
}

Term Algebra::subtract(const Term& a, const Term& b) {
  return uniform(b) ? add(a, scale(b, -1)) : map(Subtract{}, a, b, a.kind);
}

Term Algebra::multiply(const Term& a, const Term& b) {
  if (uniform(a) && !uniform(b)) {
    return with_kind(multiply(with_kind(b, a.kind), a), a.kind);
  }
  const std::optional<double> factor = uniform(b);
  if (!factor) {
    return map(Multiply{}, a, b, a.kind);
  }
  return broadcast(*factor == 1 ? a : map(Scale{*factor}, a), broadcast_shape(a.shape, b.shape));
}

Term Algebra::divide(const Term& a, const Term& b) {
  return map(Divide{}, a, b, a.kind);
}

Term Algebra::keep(const Term& x, const Term& condition) {
  const Shape shape = broadcast_shape(x.shape, condition.shape);
  if (uniform(x) == 0.0 || uniform(condition)) {
    return broadcast(uniform(condition) == 0.0 ? number(0, x.kind) : x, shape);
  }
  return map(KeepWhere{}, x, condition, x.kind);
}

Term Algebra::where(const Term& condition, const Term& a, const Term& b) {
  const Term chosen = keep(a, condition);
  return add(chosen, keep(b, is_zero(condition)));
}

// ---- Reductions. Their order is that of the Sum and MatMul kernels, which the shape fixes.

Term Algebra::as_rows(const Term& x, const Axes& axes) {
  Axes order = axes_from(0, x.rank());
  std::stable_partition(order.begin(), order.end(),
                        [&](int axis) { return std::ranges::count(axes, axis) == 0; });
  int64_t width = 1;
  for (const int axis : axes) {
    width *= x.shape[axis];
  }
  return reshape(transposed(x, order), {element_count(with_ones_at(x.shape, axes)), width});
}

Term Algebra::fold_axes(const Function& function, double start, const Term& x, const Axes& axes) {
  const Term rows = as_rows(x, axes);
  const std::vector<double> all = values(rows);
  spend(rows.shape[0]);
  std::vector<double> results(rows.shape[0], start);
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    results[i / rows.shape[1]] = function(results[i / rows.shape[1]], all[i]);
  }
  return known(x.kind, with_ones_at(x.shape, axes), std::move(results));
}

Term Algebra::sum(const Term& x, const Axes& axes) {
  if (x.known) {
    return fold_axes(std::plus(), 0, x, axes);
  }
  Term total = x;
  for (size_t first = 0, end = 1; first < axes.size(); first = end++) {
    while (end < axes.size() && axes[end] == axes[end - 1] + 1) {
      ++end;
    }
    total = apply(Sum{axes[first], axes[end - 1] + 1}, {total});
  }
  return total;
}

Term Algebra::mean(const Term& x, const Axes& axes) {
  const Term total = sum(x, axes);
  const double count = static_cast<double>(x.size()) / static_cast<double>(total.size());
  return x.known ? divide(total, number(count)) : map(Scale{1 / count}, total);
}

Term Algebra::product(Term a, Term b) {
  if (a.rank() == 1 || b.rank() == 1) {
    const bool is_row = a.rank() == 1;
    const Term y = is_row ? product(unsqueeze(a, 0), b) : product(a, unsqueeze(b, 1));
    return take(y, y.axis(is_row && b.rank() > 1 ? -2 : -1), number(0));
  }
  if (a.extent(-1) != b.extent(-2)) {
    refuse("it cannot multiply {} by {}", shape_text(a.shape), shape_text(b.shape));
  }
  const Shape stack =
      broadcast_shape({a.shape.begin(), a.shape.end() - 2}, {b.shape.begin(), b.shape.end() - 2});
  const auto stacked = [&](int64_t rows, int64_t columns) {
    Shape shape = stack;
    shape.insert(shape.end(), {rows, columns});
    return shape;
  };
  const Shape shape = stacked(a.extent(-2), b.extent(-1));
  check_shape(shape);
  if (a.size() == 0 || b.size() == 0) {
    return broadcast(number(0, a.kind), shape);
  }
  if (a.known && b.known && a.extent(-1) == 1) {
    return multiply(a, b);  // positions times frequencies, whose sines must be constants
  }
  if (b.size() == b.extent(-2) * b.extent(-1)) {
    a = reshape(a, {-1, a.extent(-1)});
    b = reshape(b, {b.extent(-2), b.extent(-1)});
  } else {
    a = broadcast(a, stacked(a.extent(-2), a.extent(-1)));
    b = broadcast(b, stacked(b.extent(-2), b.extent(-1)));
  }
  const auto turn = [&](Term& x) {
    const bool is_turned = !is_dense(x) && is_dense(moved(x, -1, -2));
    x = is_turned ? moved(x, -1, -2) : x;
    return is_turned;
  };
  const MatMul op = {turn(a), turn(b)};
  return reshape(apply(op, {a, b}), shape);
}

}  // namespace lockstep::importing
