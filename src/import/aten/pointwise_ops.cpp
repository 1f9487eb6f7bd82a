// Element-wise arithmetic, comparisons, logic and rounding.

#include <algorithm>
#include <cmath>

#include "import/aten/term.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten::pointwise {
namespace {

using namespace importing;

// (self, other), both in the result's type
template <class Formula>
Lowering of_two(Formula formula) {
  return [=](Call& c) {
    const Term a = operand(c, 0);
    return formula(a, operand(c, 1));
  };
}

// ---- Arithmetic

// (self, other, alpha)
Term scaled_other(Call& c) {
  const Term other = operand(c, 1);
  return c.has(2) ? other * operand(c, 2) : other;
}

Results addition(Call& c) {
  if (const std::optional<Proxy> joined = joined_slice_gradients(c)) {
    return *joined;
  }
  const Term a = operand(c, 0);
  return a + scaled_other(c);
}

Results subtraction(Call& c) {
  const Term a = operand(c, 0);
  return a - scaled_other(c);
}

Term sign_of(const Term& x) {
  if (x.dtype == DType::boolean) {
    return x;
  }
  if (is_float(x.dtype) && !x.constant) {
    return gradient(Abs{}, 1, x);
  }
  const Term positive = (x > 0).to(x.dtype);
  return positive - (x < 0);
}

Term truncated(const Term& x) {
  const Term whole = compute(Floor{}, compute(Abs{}, x));
  return whole * sign_of(x);
}

// Where the division that left `rest` was cut towards zero from below.
Term is_rounded_up(const Term& rest, const Term& divisor) {
  return rest * sign_of(divisor) < 0;
}

Term floored_remainder(const Term& a, const Term& b) {
  const Term rest = compute(Fmod{}, a, b);
  return rest + keep_where(b, is_rounded_up(rest, b));
}

// floor(a / b) would be one too high where the quotient is rounded up to an integer.
Term floored_quotient(const Term& a, const Term& b) {
  const Term rest = compute(Fmod{}, a, b);
  const Term excess = is_rounded_up(rest, b);
  const Term quotient = a / b;
  if (!is_float(a.dtype)) {
    return quotient - excess;
  }
  const Term floored = compute(Round{}, (a - rest) / b) - excess;
  return where(!b, quotient, floored);
}

// (self, other, rounding_mode)
Results division(Call& c) {
  const Term a = operand(c, 0);
  const Term b = operand(c, 1);
  const std::string mode = c.has(2) ? c.text(2) : "";
  if (mode == "floor") {
    return floored_quotient(a, b);
  }
  return mode == "trunc" && is_float(a.dtype) ? truncated(a / b) : a / b;
}

Term small_power(const Term& x, int exponent) {
  if (exponent <= 1) {
    return exponent == 1 ? x : Term(*x.call, broadcast(scalar(1, x.dtype), x.shape));
  }
  const Term root = small_power(x, exponent / 2);
  return exponent % 2 == 0 ? root * root : root * root * x;
}

Term raised(const Term& x, const Term& exponent) {
  const double only = uniform(exponent).value_or(NAN);
  if (only >= 0 && only <= 4 && only == std::floor(only)) {
    return small_power(x, static_cast<int>(only));
  }
  if (!is_float(x.dtype) || std::isnan(only)) {
    return compute(Raise{}, x, exponent);
  }
  if (only == -1 || only == -2) {
    return 1 / small_power(x, static_cast<int>(-only));
  }
  if (std::abs(only) == 0.5) {
    return only > 0 ? compute(Sqrt{}, x) : compute(InverseSqrt{}, x);
  }
  return compute(Power{static_cast<float>(only)}, x);
}

Results exponentiation(Call& c) {
  const Term x = operand(c, 0);
  return broadcast(raised(x, operand(c, 1)), c.shape());
}

// An integer is its own rounding.
template <class Formula>
Lowering rounding(Formula formula) {
  return [=](Call& c) {
    const Term x = operand(c, 0);
    return is_float(x.dtype) ? formula(x) : x;
  };
}

// (self, min, max), each of which may be None
Results clamping(Call& c) {
  Term x = operand(c, 0);
  const double low = c.has(1) ? uniform(c.operand(1)).value_or(NAN) : -INFINITY;
  const double high = c.has(2) ? uniform(c.operand(2)).value_or(NAN) : INFINITY;
  if (is_float(x.dtype) && low <= high) {
    const Clip clip = {static_cast<float>(low), static_cast<float>(high)};
    return broadcast(compute(clip, x), c.shape());
  }
  x = c.has(1) ? maximum(x, operand(c, 1)) : x;
  return c.has(2) ? minimum(x, operand(c, 2)) : x;
}

// ---- Comparisons

// PyTorch's rule: a number yields to any tensor, and a tensor without axes to one with axes, unless
// it is of a higher kind (Boolean, integer, float).
DType compared_type(Call& c, const Term& a, const Term& b) {
  const auto priority = [&](size_t i, const Term& x) {
    return c.is_tensor(i) ? 1 + std::min(x.rank(), 1) : 0;
  };
  if (is_integer(a.dtype) && is_integer(b.dtype) && priority(0, a) != priority(1, b)) {
    return priority(0, a) > priority(1, b) ? a.dtype : b.dtype;
  }
  return std::max(a.dtype, b.dtype);
}

template <class Formula>
Lowering comparison(Formula formula) {
  return [=](Call& c) {
    const Term a = argument(c, 0);
    const Term b = argument(c, 1);
    const DType common = compared_type(c, a, b);
    const Term first = a.to(common);
    return formula(first, b.to(common));
  };
}

Term differ(const Term& a, const Term& b) {
  return !equal(a, b);
}

Results is_infinite(Call& c) {
  const Term x = argument(c, 0);
  if (!is_float(x.dtype)) {
    return broadcast(scalar(0, DType::boolean), x.shape);
  }
  return equal(compute(Abs{}, x), INFINITY);
}

// (condition, self, other). A negated condition swaps the choices, which saves a kernel.
Results selection(Call& c) {
  const Term a = operand(c, 1);
  const Term b = operand(c, 2);
  const AtenNode* source = producer(c, *c.node, 0);
  if (source != nullptr && c.tensor(0).dtype == DType::boolean &&
      (source->op == "bitwise_not.default" || source->op == "logical_not.default")) {
    return where(read_node(c, *source, [&] { return operand(c, 0); }), b, a);
  }
  return where(argument(c, 0), a, b);
}

// ---- Bits. Booleans add as "or", and multiply as "and".

Term bits_in_both(const Term& a, const Term& b) {
  return a.dtype == DType::boolean ? a * b : compute(BitwiseAnd{}, a, b);
}

Term bits_in_either(const Term& a, const Term& b) {
  const Term sum = a + b;
  return a.dtype == DType::boolean ? sum : sum - bits_in_both(a, b);
}

Term bits_in_one(const Term& a, const Term& b) {
  if (a.dtype == DType::boolean) {
    return differ(a, b);
  }
  const Term sum = a + b;
  return sum - bits_in_both(a, b) * 2;
}

Results inverted_bits(Call& c) {
  const Term x = operand(c, 0);
  return x.dtype == DType::boolean ? !x : -1 - x;
}

// Raise gives 0 for a count that is negative or past the width, as the shift must.
Term shifted_left(const Term& a, const Term& count) {
  return a * compute(Raise{}, 2, count);
}

// Such a count leaves only the sign.
Term shifted_right(const Term& narrow, const Term& count) {
  const Term a = narrow.to(DType::i64);
  const Term divisor = compute(Raise{}, 2, count.to(DType::i64));
  const Term sign = -(a < 0).to(DType::i64);
  const Term quotient = floored_quotient(a, maximum(divisor, 1));
  return where(divisor > 0, quotient, sign);
}

Lowerings arithmetic_lowerings() {
  return {
      {"add", addition},
      {"sub", subtraction},
      {"mul", of_two(std::multiplies<Term>())},
      {"div", division},
      {"floor_divide", of_two(floored_quotient)},
      {"remainder", of_two(floored_remainder)},
      {"fmod", of_two([](const Term& a, const Term& b) { return compute(Fmod{}, a, b); })},
      {"pow", exponentiation},
      {"neg", [](Call& c) { return -operand(c, 0); }},
      {"abs", [](Call& c) { return compute(Abs{}, operand(c, 0)); }},
      {"sign", [](Call& c) { return sign_of(operand(c, 0)); }},
      {"reciprocal", [](Call& c) { return 1 / operand(c, 0); }},
      {"maximum", of_two(maximum)},
      {"minimum", of_two(minimum)},
      {"clamp", clamping},
      {"hardtanh", clamping},
      {"floor", rounding([](const Term& x) { return compute(Floor{}, x); })},
      {"ceil", rounding([](const Term& x) { return -compute(Floor{}, -x); })},
      {"round.default", rounding([](const Term& x) { return compute(Round{}, x); })},
      {"trunc", rounding(truncated)},

      {"eq", comparison([](const Term& a, const Term& b) { return equal(a, b); })},
      {"ne", comparison(differ)},
      {"lt", comparison(std::less())},
      {"le", comparison(std::less_equal())},
      {"gt", comparison(std::greater())},
      {"ge", comparison(std::greater_equal())},
      {"isnan", [](Call& c) { return differ(argument(c, 0), argument(c, 0)); }},
      {"isinf", is_infinite},
      {"where.self", selection},

      {"logical_not", [](Call& c) { return !argument(c, 0); }},
      {"logical_and", of_two(bits_in_both)},
      {"logical_or", of_two(bits_in_either)},
      {"logical_xor", of_two(bits_in_one)},
      {"bitwise_not", inverted_bits},
      {"bitwise_and", of_two(bits_in_both)},
      {"bitwise_or", of_two(bits_in_either)},
      {"bitwise_xor", of_two(bits_in_one)},
      {"bitwise_left_shift", of_two(shifted_left)},
      {"bitwise_right_shift", of_two(shifted_right)},
      {"__lshift__", of_two(shifted_left)},
      {"__rshift__", of_two(shifted_right)},
  };
}

}  // namespace
}  // namespace lockstep::aten::pointwise

namespace lockstep::aten {

Lowerings pointwise_lowerings() {
  Lowerings all = pointwise::arithmetic_lowerings();
  all.merge(pointwise::activation_lowerings());
  all.merge(pointwise::math_lowerings());
  all.merge(pointwise::fft_lowerings());
  return all;
}

}  // namespace lockstep::aten
