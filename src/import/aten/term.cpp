#include "import/aten/term.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace lockstep::aten::pointwise {
namespace {

using namespace importing;

constexpr int64_t max_exact_integer = int64_t{1} << 53;  // in a constant, which holds doubles

bool fits_constant(int64_t value) {
  return -max_exact_integer < value && value < max_exact_integer;
}

// Both as tensors of one type.
std::pair<Term, Term> unified(const Term& a, const Term& b) {
  if (a.call == nullptr) {
    return {Term(*b.call, scalar(a.number, b.dtype)), b};
  }
  if (b.call == nullptr) {
    return {a, Term(*a.call, scalar(b.number, a.dtype))};
  }
  const Term first = a.to(std::max(a.dtype, b.dtype));
  return {first, b.to(first.dtype)};
}

Term stretched(const Term& x, const Proxy& other) {
  return {*x.call, broadcast(x, broadcast_shape(x.shape, other.shape))};
}

// Nothing if the result is too large to fold, or has an integer that a double would round.
std::optional<Proxy> folded(Call& c, const ElementwiseFunction& function, const Proxy& a,
                            const Proxy& b) {
  const Shape distinct = broadcast_shape(unbroadcast(a).shape, unbroadcast(b).shape);
  if (element_count(distinct) > onnx_max_constant_elements) {
    return std::nullopt;
  }
  if (is_float(a.dtype) || Elementwise{function}.info().signature != Signature::numbers) {
    return c.map(function, a, b);
  }
  bool is_exact = true;
  const auto in_integers = [&]<class Function>(Function own) -> Tracer::Function {
    if constexpr (TakesIntegers<Function>) {
      return [own, &is_exact](double x, double y) {
        const int64_t result = evaluate(own, static_cast<int64_t>(x), static_cast<int64_t>(y));
        is_exact = is_exact && fits_constant(result);
        return static_cast<double>(result);
      };
    }
    return {};
  };
  const Proxy result = c.fold(std::visit(in_integers, function), a, b, a.dtype);
  return is_exact ? std::optional(result) : std::nullopt;
}

// Moves a constant into the graph.
Proxy unfolded(Call& c, const Proxy& x) {
  return broadcast(c.proxy(c.value(unbroadcast(x))), x.shape);
}

// A value of four axes may be channels-last, and then a Reshape of it is a copy.
int reshape_cost(const Call& c, const Proxy& x) {
  const Shape shape = x.base == no_value ? Shape() : c.builder.shape(x.base);
  return shape.size() != 4 ? 0 : (shape == x.shape ? 2 : 1);
}

using Binary = std::function<Proxy(const Proxy&, const Proxy&)>;

// Where one operand reshapes or transposes a value, and the other fits that value's shape, runs
// `kernel` in that shape and returns the same view of its result.
Proxy on_base(Call& c, const Proxy& first, const Proxy& second, const Binary& kernel) {
  const Shape shape = broadcast_shape(first.shape, second.shape);
  const Proxy a = broadcast(first, shape);
  const Proxy b = broadcast(second, shape);
  const bool prefers_b = reshape_cost(c, b) > reshape_cost(c, a);
  for (const Proxy* lead : {prefers_b ? &b : &a, prefers_b ? &a : &b}) {
    const std::optional<Axes> order = order_in_base(c, *lead);
    if (!order) {
      continue;
    }
    const bool takes_any_strides = is_row_major(*lead) && reshape_cost(c, *lead) > 0;
    const auto in_base_shape = [&](const Proxy& x) -> std::optional<Proxy> {
      const Proxy ordered = permute(x, *order);
      if (!takes_any_strides && !is_row_major(unbroadcast(ordered))) {
        return std::nullopt;
      }
      return reshaped_view(ordered, c.builder.shape(lead->base));
    };
    const std::optional<Proxy> x = in_base_shape(a);
    const std::optional<Proxy> y = in_base_shape(b);
    if (x && y) {
      return view(kernel(*x, *y), shape, lead->strides, 0);
    }
  }
  return kernel(a, b);
}

// The next float above or below x. Denormal numbers count as zero.
double next_float(double x, float towards) {
  const float next = std::nextafter(static_cast<float>(x), towards);
  return x == 0 ? std::copysign(FLT_MIN, towards) : next;
}

bool is_finite_number(const Proxy& x) {
  return std::isfinite(uniform(x).value_or(NAN));
}

}  // namespace

Term::Term(double value) : Proxy(scalar(value)), number(value) {}

std::optional<Axes> order_in_base(const Call& c, const Proxy& x) {
  if (x.base == no_value || x.size() != element_count(c.builder.shape(x.base))) {
    return std::nullopt;
  }
  Axes order = axes_from(0, x.rank());
  if (!is_row_major(x)) {
    std::ranges::stable_sort(order, std::greater(), [&](int axis) { return x.strides[axis]; });
  }
  return is_row_major(permute(x, order)) ? std::optional(order) : std::nullopt;
}

Term argument(Call& c, size_t i) {
  const bool is_whole = c.has(i) && std::holds_alternative<Size>(c.node->arguments[i].value);
  if (!is_whole || fits_constant(c.wide_integer(i))) {
    return {c, c.tensor(i)};
  }
  Tensor tensor = Tensor::zeros(DType::i64, {});
  tensor.as<int64_t>()[0] = c.wide_integer(i);
  return {c, c.proxy(c.builder.literal(std::move(tensor)))};
}

Term operand(Call& c, size_t i) {
  return argument(c, i).to(c.dtype());
}

Term compute(const ElementwiseFunction& function, const Term& a) {
  return compute(function, a, 0);
}

Term compute(const ElementwiseFunction& function, const Term& a, const Term& b) {
  const bool masks = std::holds_alternative<KeepWhere>(function);
  const std::pair<Term, Term> both = masks ? std::pair(a, b) : unified(a, b);
  Call& c = *both.first.call;
  Proxy x = both.first;
  const Proxy& y = both.second;
  if (x.constant && y.constant) {
    if (const std::optional<Proxy> result = folded(c, function, x, y)) {
      return {c, *result};
    }
    x = unfolded(c, x);
  }
  return {c,
          on_base(c, x, y, [&](const Proxy& p, const Proxy& q) { return c.map(function, p, q); })};
}

Term gradient(const ElementwiseFunction& function, const Term& dy, const Term& x) {
  Call& c = *x.call;
  const Elementwise op = {function, {}, !std::holds_alternative<ReluGrad>(function)};
  const auto kernel = [&](const Proxy& p, const Proxy& q) {
    // A batch norm absorbs the gradient of its ReLU only if no operand is broadcast.
    const bool is_relu =
        std::holds_alternative<ReluGrad>(function) || std::holds_alternative<Clip>(function);
    const Proxy factor = is_relu && q.rank() == 4 ? p : unbroadcast(p);
    return c.apply(op, {factor, q});
  };
  return {c, on_base(c, c.cast(dy, DType::f32), c.cast(x, DType::f32), kernel)};
}

Term operator+(const Term& a, const Term& b) {
  const auto [x, y] = unified(a, b);
  if (const std::optional<double> amount = uniform(y)) {
    return stretched(*amount == 0 ? x : compute(Shift{*amount}, x), y);
  }
  // A bias comes second, where Tracer::map() looks for it.
  const bool swaps = uniform(x) || unbroadcast(x).size() < unbroadcast(y).size();
  return swaps ? y + x : compute(Add{}, x, y);
}

Term operator-(const Term& a, const Term& b) {
  const auto [x, y] = unified(a, b);
  return uniform(y) ? x + -y : compute(Subtract{}, x, y);
}

Term operator*(const Term& a, const Term& b) {
  const auto [x, y] = unified(a, b);
  if (const std::optional<double> factor = uniform(y)) {
    return stretched(*factor == 1 ? x : compute(Scale{*factor}, x), y);
  }
  return uniform(x) ? y * x : compute(Multiply{}, x, y);
}

Term operator/(const Term& a, const Term& b) {
  const auto [x, y] = unified(a, b);
  const double divisor = uniform(y).value_or(0);
  int exponent = 0;
  const bool has_exact_inverse =
      is_float(x.dtype) && std::frexp(divisor, &exponent) == 0.5 && std::abs(exponent) < 100;
  return has_exact_inverse ? stretched(x * (1 / divisor), y) : compute(Divide{}, x, y);
}

Term operator-(const Term& x) {
  return compute(Scale{-1}, x);
}

Term operator<(const Term& a, const Term& b) {
  return compute(Less{}, a, b);
}

// Against a number it takes one comparison, with the next number.
Term operator<=(const Term& a, const Term& b) {
  const auto [x, y] = unified(a, b);
  if (!is_float(x.dtype)) {
    return !(y < x);
  }
  if (is_finite_number(y)) {
    return stretched(x < next_float(uniform(y).value_or(0), INFINITY), y);
  }
  if (is_finite_number(x)) {
    return stretched(next_float(uniform(x).value_or(0), -INFINITY) < y, x);
  }
  const Term is_less = x < y;
  return is_less + equal(x, y);
}

Term operator>(const Term& a, const Term& b) {
  return b < a;
}

Term operator>=(const Term& a, const Term& b) {
  return b <= a;
}

Term equal(const Term& a, const Term& b) {
  return compute(Equal{}, a, b);
}

// As Booleans, 1 - 1 is false and 0 - 1 is true. That needs no second operand.
Term operator!(const Term& x) {
  return x.dtype == DType::boolean ? compute(Shift{-1}, x) : equal(x, 0);
}

Term keep_where(const Term& x, const Term& condition) {
  Call& c = *condition.call;
  if (uniform(x) == 0.0 || uniform(condition)) {
    return {c, c.keep_where(x, condition)};
  }
  return compute(KeepWhere{}, Term(c, x), condition.to(DType::boolean));
}

Term where(const Term& condition, const Term& a, const Term& b) {
  const bool are_numbers = a.call == nullptr && b.call == nullptr;
  const auto [x, y] = unified(are_numbers ? Term(*condition.call, a) : a, b);
  const Term chosen = keep_where(x, condition);
  return chosen + keep_where(y, !condition);
}

Term maximum(const Term& a, const Term& b) {
  return compute(Maximum{}, a, b);
}

Term minimum(const Term& a, const Term& b) {
  const auto [x, y] = unified(a, b);
  if (!is_float(x.dtype)) {
    return where(y < x, y, x);  // negating an integer can wrap around
  }
  if (is_finite_number(y)) {
    const auto high = static_cast<float>(uniform(y).value_or(0));
    return stretched(compute(Clip{-INFINITY, high}, x), y);
  }
  const Term negated = -x;
  return -maximum(negated, -y);
}

Term polynomial(const Term& x, std::initializer_list<double> from_highest) {
  Term sum = *from_highest.begin();
  for (const double coefficient : std::span(from_highest).subspan(1)) {
    sum = x * sum + coefficient;
  }
  return sum;
}

const AtenNode* producer(const Call& c, const AtenNode& node, size_t i) {
  const auto* value =
      i < node.arguments.size() ? std::get_if<Reference>(&node.arguments[i].value) : nullptr;
  const bool is_result = value != nullptr && value->kind == Reference::Kind::node;
  return is_result ? &c.graph->nodes[value->index] : nullptr;
}

}  // namespace lockstep::aten::pointwise
