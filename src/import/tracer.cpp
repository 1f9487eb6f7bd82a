#include <algorithm>
#include <cmath>
#include <utility>

#include "import/proxy.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::importing {
namespace {

constexpr int64_t max_folded_elements = int64_t{1} << 29;

// DType lists its members from narrow to wide.
DType promoted(const Proxy& a, const Proxy& b) {
  return std::max(a.dtype, b.dtype);
}

// The distance between consecutive indices, if it is always the same and not 0.
std::optional<int64_t> even_step(const std::vector<double>& indices) {
  const double step = indices.size() > 1 ? indices[1] - indices[0] : 1;
  const auto differs = [&](double a, double b) { return b - a != step; };
  if (step == 0 || std::ranges::adjacent_find(indices, differs) != indices.end()) {
    return std::nullopt;
  }
  return static_cast<int64_t>(step);
}

}  // namespace

Proxy Tracer::proxy(ValueId value) const {
  check_shape(builder.shape(value));
  return {{builder.shape(value), builder.dtype(value)}, nullptr, value};
}

bool Tracer::spans_base(const Proxy& x) const {
  return x.base != no_value && is_row_major(x) && x.size() == element_count(builder.shape(x.base));
}

ValueId Tracer::value(const Proxy& x) {
  if (x.size() == 0) {
    refuse("it computes on an empty value, of shape {}", shape_text(x.shape));
  }
  const std::optional<double> only = uniform(x);
  if (only && (is_float(x.dtype) || std::abs(*only) <= 0x1p24)) {
    return builder.constant(static_cast<float>(*only), x.shape, x.dtype);
  }
  const Proxy distinct = unbroadcast(x);
  if (x.constant) {
    const ValueId literal = builder.literal(tensor_of(x.dtype, distinct.shape, values(distinct)));
    return builder.broadcast(literal, x.shape);
  }
  const auto [copy, is_new] = copies_.try_emplace({x.base, x.shape, x.strides, x.first});
  if (is_new) {
    const View strided = {distinct.shape, distinct.strides, distinct.first};
    copy->second = builder.broadcast(spans_base(distinct) ? builder.reshape(x.base, distinct.shape)
                                                          : builder.apply(strided, {x.base}),
                                     x.shape);
    sources_.try_emplace(copy->second, x);
  }
  return copy->second;
}

Proxy Tracer::before_copy(const Proxy& x) const {
  const auto found = sources_.find(x.base);
  if (found == sources_.end() || found->second.rank() != x.rank() || x.first != 0) {
    return x;
  }
  const Proxy copy = proxy(x.base);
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
  return permute(found->second, order);
}

ValueId Tracer::index_value(const Proxy& x, int64_t rows) {
  constexpr int64_t max_rows = int64_t{1} << 30;  // Builder::indices() clamps to this
  if (rows > max_rows) {
    refuse("it picks from more than {} rows", count_text(max_rows));
  }
  return builder.indices(value(reshape(x, {-1})));
}

Proxy Tracer::apply(const Op& op, const std::vector<Proxy>& operands) {
  std::vector<ValueId> ids(operands.size());
  std::ranges::transform(operands, ids.begin(), [&](const Proxy& x) { return value(x); });
  return proxy(builder.apply(op, ids));
}

void Tracer::count_folded(int64_t elements) {
  folded_ += std::min(elements, max_folded_elements);
  if (elements > onnx_max_constant_elements || folded_ > max_folded_elements) {
    refuse(
        "its constants are past the limit of {} elements each and {} in all. What is computed "
        "from shapes alone counts too, so shorter axes or a smaller --grain may help",
        count_text(onnx_max_constant_elements), count_text(max_folded_elements));
  }
}

std::vector<double> Tracer::values(const Proxy& x) {
  if (x.constant == nullptr) {
    refuse("it needs a constant where it has a value that depends on the data or the weights");
  }
  count_folded(x.size());
  std::vector<double> all(x.size());
  const bool is_contiguous = is_row_major(x);
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    all[i] = (*x.constant)[x.first + (is_contiguous ? i : strided_index(x.shape, x.strides, i))];
  }
  return all;
}

// ---- Copies

Proxy Tracer::cast(Proxy x, DType dtype) {
  const bool is_exact = dtype > x.dtype && (is_integer(dtype) || byte_size(x.dtype) == 1);
  if (dtype == x.dtype || (x.constant && is_exact)) {
    x.dtype = dtype;
    return x;
  }
  return x.constant ? fold([](double a, double) { return a; }, x, scalar(0), dtype)
                    : map(Cast{dtype}, x);
}

Proxy Tracer::reshape(const Proxy& x, Shape shape) {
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
  if (const std::optional<Proxy> same = reshaped_view(x, shape)) {
    return *same;
  }
  return x.constant ? make_constant(x.dtype, shape, values(x)) : reshape(proxy(value(x)), shape);
}

Proxy Tracer::unsqueeze(const Proxy& x, int axis, int64_t copies) {
  Shape shape = x.shape;
  shape.insert(shape.begin() + axis, 1);
  return broadcast(reshape(x, shape), with_extent(shape, axis, copies));
}

Proxy Tracer::detach(const Proxy& x) {
  return x.constant ? x : proxy(builder.detach(value(x)));
}

Proxy Tracer::concat(const std::vector<Proxy>& parts, int64_t named_axis) {
  std::vector<Proxy> filled = parts;
  std::erase_if(filled, [](const Proxy& part) { return part.size() == 0; });
  if (filled.size() <= 1) {
    return filled.empty() ? parts[0] : filled[0];
  }
  const int axis = filled[0].axis(named_axis);
  if (!std::ranges::all_of(filled, [](const Proxy& part) { return part.constant != nullptr; })) {
    return apply(Concat{axis}, filled);
  }
  Shape shape = with_extent(movedim(filled[0], axis, 0).shape, 0, 0);
  std::vector<double> all;
  for (const Proxy& part : filled) {
    const Proxy front = movedim(part, axis, 0);
    if (with_ones_at(front.shape, {0}) != with_ones_at(shape, {0})) {
      refuse("it cannot join {} and {}", shape_text(filled[0].shape), shape_text(part.shape));
    }
    shape[0] += front.shape[0];
    const std::vector<double> some = values(front);
    all.insert(all.end(), some.begin(), some.end());
    count_folded(std::ssize(all));
  }
  return movedim(make_constant(filled[0].dtype, shape, std::move(all)), 0, axis);
}

Proxy Tracer::take(const Proxy& x, int axis, const Proxy& indices) {
  Shape shape = x.shape;
  shape.insert(shape.erase(shape.begin() + axis), indices.shape.begin(), indices.shape.end());
  check_shape(shape);
  const std::vector<double> listed = indices.constant ? values(indices) : std::vector<double>();
  for (const double position : listed) {
    if (!(position >= 0 && position < static_cast<double>(x.shape[axis]))) {
      refuse("it takes place {} of an axis of {}", position, x.shape[axis]);
    }
  }
  if (element_count(shape) == 0) {
    return make_constant(x.dtype, shape, {});
  }
  if (const std::optional<int64_t> step = even_step(listed); step && indices.constant) {
    return reshape(sliced(x, axis, static_cast<int64_t>(listed[0]), indices.size(), *step), shape);
  }
  const Proxy table = movedim(x, axis, 0);
  Proxy rows;
  if (x.constant && indices.constant) {
    count_folded(element_count(shape));
    const std::vector<double> all = values(table);
    const int64_t width = table.size() / table.shape[0];
    std::vector<double> taken;
    for (const double position : listed) {
      const auto row = all.begin() + static_cast<int64_t>(position) * width;
      taken.insert(taken.end(), row, row + width);
    }
    rows = make_constant(x.dtype, with_extent(table.shape, 0, indices.size()), std::move(taken));
  } else {
    const ValueId source = value(table);
    rows = proxy(builder.apply(Gather{}, {source, index_value(indices, table.shape[0])}));
  }
  return reshape(movedim(rows, 0, axis), shape);
}

Proxy Tracer::pad(const Proxy& x, int axis, int64_t before, int64_t after, const Proxy& fill) {
  const auto border = [&](int64_t count) {
    return broadcast(cast(fill, x.dtype), with_extent(x.shape, axis, std::max<int64_t>(count, 0)));
  };
  const Proxy padded = concat({border(before), x, border(after)}, axis);
  const int64_t count = before + x.shape[axis] + after;
  return sliced(padded, axis, std::max<int64_t>(-before, 0), count);
}

// ---- Element-wise operations. A broadcast element is computed once.

Proxy Tracer::tabulate(DType dtype, int64_t count, const std::function<double(int64_t)>& element) {
  count_folded(count);
  std::vector<double> all(count);
  std::ranges::generate(all, [&, i = int64_t{0}]() mutable { return element(i++); });
  return make_constant(dtype, {count}, std::move(all));
}

Proxy Tracer::fold(const Function& function, const Proxy& a, const Proxy& b, DType dtype) {
  const Shape distinct = broadcast_shape(unbroadcast(a).shape, unbroadcast(b).shape);
  std::vector<double> results = values(broadcast(unbroadcast(a), distinct));
  if (const std::optional<double> only = uniform(b)) {
    std::ranges::transform(results, results.begin(), [&](double x) { return function(x, *only); });
  } else {
    std::ranges::transform(results, values(broadcast(unbroadcast(b), distinct)), results.begin(),
                           function);
  }
  return broadcast(make_constant(dtype, distinct, std::move(results)),
                   broadcast_shape(a.shape, b.shape));
}

Proxy Tracer::map(const ElementwiseFunction& function, const Proxy& a) {
  return map(function, a, scalar(0, a.dtype));
}

Proxy Tracer::map(const ElementwiseFunction& function, const Proxy& a, const Proxy& b) {
  const FunctionInfo info = Elementwise{function}.info();
  const bool masks = info.signature == Signature::masked;
  const DType own = masks ? a.dtype : promoted(a, b);
  const DType common = info.signature == Signature::floats ? DType::f32 : own;
  const Shape shape = broadcast_shape(a.shape, b.shape);
  const DType dtype = info.signature == Signature::comparison ? DType::boolean : common;
  if (element_count(shape) == 0) {
    return make_constant(dtype, shape, {});
  }
  if (a.constant && b.constant) {
    const auto in_double = [](auto f) -> Function {
      return [f](double x, double y) { return evaluate(f, x, y); };
    };
    return fold(std::visit(in_double, function), a, b, dtype);
  }
  // The compiler keeps feature maps channels-last, but knows no volumes.
  const auto is_volume_with_channels_last = [&](const Proxy& v) {
    return v.rank() == 5 && v.shape == shape && v.strides[1] == 1 && v.strides[4] > 1;
  };
  if (is_volume_with_channels_last(a) && is_volume_with_channels_last(b)) {
    return movedim(map(function, movedim(a, 1, 4), movedim(b, 1, 4)), 4, 1);
  }
  Proxy x = unbroadcast(cast(a, common));
  Proxy y = unbroadcast(cast(b, masks ? DType::boolean : common));
  const Shape distinct = broadcast_shape(x.shape, y.shape);
  // An activation or a bias follows its product directly, so that the compiler can fuse them.
  if (spans_base(x) && x.size() == element_count(distinct)) {
    const Proxy whole = proxy(x.base);
    const bool is_bias = y.size() == 1 || (y.size() == y.shape.back() && x.size() > 1 &&
                                           whole.shape.back() == y.size());
    x = is_bias ? whole : x;
    y = is_bias ? reshape(y, y.size() == 1 ? Shape{} : Shape{-1}) : y;
  }
  const Proxy result =
      apply(Elementwise{function}, info.arity == 1 ? std::vector{x} : std::vector{x, y});
  return broadcast(reshape(result, distinct), shape);
}

Proxy Tracer::add(const Proxy& a, const Proxy& b) {
  if (b.constant == nullptr && (a.constant != nullptr || a.size() < b.size())) {
    return add(b, a);
  }
  const std::optional<double> amount = uniform(b);
  if (!amount) {
    return map(Add{}, a, b);
  }
  const Proxy x = cast(a, promoted(a, b));
  return broadcast(*amount == 0 ? x : map(Shift{*amount}, x), broadcast_shape(a.shape, b.shape));
}

Proxy Tracer::subtract(const Proxy& a, const Proxy& b) {
  return uniform(b) ? add(a, scale(cast(b, promoted(a, b)), -1)) : map(Subtract{}, a, b);
}

Proxy Tracer::multiply(const Proxy& a, const Proxy& b) {
  const std::optional<double> factor = uniform(b);
  if (!factor) {
    return uniform(a) ? multiply(b, a) : map(Multiply{}, a, b);
  }
  const Proxy x = cast(a, promoted(a, b));
  return broadcast(*factor == 1 ? x : map(Scale{*factor}, x), broadcast_shape(a.shape, b.shape));
}

// Negating an integer can wrap around.
Proxy Tracer::minimum(const Proxy& a, const Proxy& b) {
  if (!is_float(a.dtype)) {
    return where(less(b, a), b, a);
  }
  const Proxy negated = scale(a, -1);
  return scale(maximum(negated, scale(b, -1)), -1);
}

Proxy Tracer::less_equal(const Proxy& a, const Proxy& b) {
  const Proxy is_less = less(a, b);
  return add(is_less, equal(a, b));
}

Proxy Tracer::keep_where(const Proxy& x, const Proxy& condition) {
  const Shape shape = broadcast_shape(x.shape, condition.shape);
  if (uniform(x) == 0.0 || uniform(condition)) {
    return broadcast(uniform(condition) == 0.0 ? scalar(0, x.dtype) : x, shape);
  }
  return map(KeepWhere{}, x, condition);
}

Proxy Tracer::where(const Proxy& condition, const Proxy& a, const Proxy& b) {
  const Proxy chosen = keep_where(a, condition);
  return add(chosen, keep_where(b, is_zero(condition)));
}

// ---- Reductions. Their order is that of the Sum and MatMul kernels, which the shape fixes.

Proxy Tracer::as_rows(const Proxy& x, const Axes& axes) {
  Axes order = axes_from(0, x.rank());
  std::stable_partition(order.begin(), order.end(),
                        [&](int axis) { return std::ranges::count(axes, axis) == 0; });
  int64_t width = 1;
  for (const int axis : axes) {
    width *= x.shape[axis];
  }
  return reshape(permute(x, order), {element_count(with_ones_at(x.shape, axes)), width});
}

Proxy Tracer::fold_axes(const Function& function, double start, const Proxy& x, const Axes& axes) {
  const Proxy rows = as_rows(x, axes);
  const std::vector<double> all = values(rows);
  count_folded(rows.shape[0]);
  std::vector<double> results(rows.shape[0], start);
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    results[i / rows.shape[1]] = function(results[i / rows.shape[1]], all[i]);
  }
  return make_constant(x.dtype, with_ones_at(x.shape, axes), std::move(results));
}

Proxy Tracer::sum(const Proxy& x, const Axes& axes) {
  Proxy total = byte_size(x.dtype) == 1 ? cast(x, DType::i64) : x;
  if (x.constant) {
    return fold_axes(std::plus(), 0, total, axes);
  }
  for (size_t first = 0, end = 1; first < axes.size(); first = end++) {
    while (end < axes.size() && axes[end] == axes[end - 1] + 1) {
      ++end;
    }
    total = apply(Sum{axes[first], axes[end - 1] + 1}, {total});
  }
  return total;
}

Proxy Tracer::mean(const Proxy& x, const Axes& axes) {
  const Proxy total = sum(x, axes);
  const double count = static_cast<double>(x.size()) / static_cast<double>(total.size());
  return x.constant ? divide(total, scalar(count)) : map(Scale{1 / count}, total);
}

Proxy Tracer::matmul(Proxy a, Proxy b) {
  if (a.rank() == 1 || b.rank() == 1) {
    const bool is_row = a.rank() == 1;
    const Proxy y = is_row ? matmul(unsqueeze(a, 0), b) : matmul(a, unsqueeze(b, 1));
    return take(y, y.axis(is_row && b.rank() > 1 ? -2 : -1), scalar(0));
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
    return broadcast(scalar(0, a.dtype), shape);
  }
  if (a.constant && b.constant && a.extent(-1) == 1) {
    return multiply(a, b);  // positions times frequencies, as in rotary embeddings, stay constant
  }
  if (!is_float(promoted(a, b))) {
    // The kernel takes only floats, which would round.
    const Proxy columns = unsqueeze(b, b.rank() - 2);
    const Proxy products = multiply(unsqueeze(a, a.rank()), columns);
    return cast(reshape(sum(products, {products.rank() - 2}), shape), promoted(a, b));
  }
  if (!is_float(a.dtype) || !is_float(b.dtype)) {
    const bool kept_fp32 = std::exchange(builder.graph.keeps_fp32, true);
    const Proxy left = cast(a, DType::f32);
    Proxy y = matmul(left, cast(b, DType::f32));
    builder.graph.keeps_fp32 = kept_fp32;
    return y;
  }
  if (b.size() == b.extent(-2) * b.extent(-1)) {
    a = reshape(a, {-1, a.extent(-1)});
    b = reshape(b, {b.extent(-2), b.extent(-1)});
  } else {
    a = broadcast(a, stacked(a.extent(-2), a.extent(-1)));
    b = broadcast(b, stacked(b.extent(-2), b.extent(-1)));
  }
  const auto strip_transpose = [&](Proxy& x) {
    const bool is_transposed = !spans_base(x) && spans_base(movedim(x, -1, -2));
    x = is_transposed ? movedim(x, -1, -2) : x;
    return is_transposed;
  };
  const MatMul op = {strip_transpose(a), strip_transpose(b)};
  return reshape(apply(op, {a, b}), shape);
}

}  // namespace lockstep::importing
