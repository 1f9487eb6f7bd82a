// Transcendental and special functions. Those without a kernel are formulas of those with one.

#include <cmath>
#include <numbers>

#include "import/aten/term.hpp"
#include "lockstep/core/elementary.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten::pointwise {
namespace {

using std::numbers::pi;

Term abs_of(const Term& x) {
  return compute(Abs{}, x);
}

Term exp_of(const Term& x) {
  return compute(Exp{}, x);
}

Term log_of(const Term& x) {
  return compute(Log{}, x);
}

Term log1p_of(const Term& x) {
  return compute(Log1p{}, x);
}

Term sqrt_of(const Term& x) {
  return compute(Sqrt{}, x);
}

// ---- Trigonometric and hyperbolic functions

Term tan_of(const Term& x) {
  return compute(Sin{}, x) / compute(Cos{}, x);
}

// sqrt(1 - x^2), without cancellation near 1.
Term other_leg(const Term& x) {
  return sqrt_of((1 - x) * (1 + x));
}

Term sinh_of(const Term& x) {
  return (compute(Expm1{}, x) - compute(Expm1{}, -x)) / 2;
}

// Past 2^20 the square might overflow, and 1 no longer counts beside it.
Term asinh_of(const Term& x) {
  const Term a = abs_of(x);
  const Term square = a * a;
  const Term near = log1p_of(a + square / (sqrt_of(square + 1) + 1));
  return where(a > 0x1p20, log_of(a) + std::numbers::ln2, near) * where(x < 0, -1, 1);
}

Term acosh_of(const Term& x) {
  const Term t = x - 1;
  return where(x > 0x1p20, log_of(x) + std::numbers::ln2,
               log1p_of(t + sqrt_of(t) * sqrt_of(x + 1)));
}

// The squares could overflow, but their ratio cannot. It is NaN for 0 / 0 and inf / inf.
Results hypotenuse(Call& c) {
  const Fp32Scope fp32(c);
  const Term a = abs_of(operand(c, 0));
  const Term b = abs_of(operand(c, 1));
  const Term longer = maximum(a, b);
  const Term ratio = minimum(a, b) / longer;
  return longer * sqrt_of(keep_where(ratio * ratio, ratio < 2) + 1);
}

// floor(log2(x)) must be exact for a power of two, which a product with 1 / ln 2 can miss. So the
// nearest power is taken out first; the limit keeps it finite for 0 and inf.
Term log2_of(const Term& x) {
  const Term nearest = compute(Round{}, compute(Clip{-126, 126}, log_of(x) * std::numbers::log2e));
  return nearest + log_of(x * compute(Raise{}, 2, -nearest)) * std::numbers::log2e;
}

// ---- The error function

// exp(x^2) erfc(x) for x >= 0: a fit in t, with a relative error of 1.2e-7.
Term scaled_tail(const Term& x) {
  const Term t = 1 / (x / 2 + 1);
  return t * exp_of(polynomial(t, {0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807,
                                   -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223}));
}

Term erfc_of(const Term& x) {
  const Term tail = scaled_tail(abs_of(x)) * exp_of(-(x * x));
  return where(x < 0, 2 - tail, tail);
}

Term erfcx_of(const Term& x) {
  const Term tail = scaled_tail(abs_of(x));
  return where(x < 0, exp_of(x * x) * 2 - tail, tail);
}

// Giles's approximation for single precision.
Term erfinv_of(const Term& x) {
  const Term w = -log_of((1 - x) * (1 + x));
  const Term centre =
      polynomial(w - 2.5, {2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06,
                           0.00021858087, -0.00125372503, -0.00417768164, 0.246640727, 1.50140941});
  const Term tail = polynomial(
      sqrt_of(w) - 3, {-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844,
                       0.00573950773, -0.0076224613, 0.00943887047, 1.00167406, 2.83297682});
  return where(w < 5, centre, where(equal(w, INFINITY), INFINITY, tail)) * x;
}

// ---- The gamma function. Stirling's series is exact in fp32 from 4 on. The recurrence
// gamma(x + 1) = x gamma(x) leads there, and a negative x is reflected to 1 - x.

Term reflected(const Term& x) {
  return where(x < 0, 1 - x, x);
}

// pi x, less the nearest multiple of pi, so that it is 0 at each pole.
Term angle_from_pole(const Term& x) {
  return (x - compute(Round{}, x)) * pi;
}

Term lgamma_of(const Term& x) {
  const Term a = reflected(x);
  const Term is_small = a < 4;
  const Term z = a + keep_where(4, is_small);
  const Term series = polynomial(1 / (z * z), {-1 / 1680.0, 1 / 1260.0, -1 / 360.0, 1 / 12.0}) / z;
  const Term stirling = (z - 0.5) * (log_of(z) - 1) + (series + (elementary::log(2 * pi) - 1) / 2);
  const Term y = stirling - keep_where(log_of(a * (a + 1) * (a + 2) * (a + 3)), is_small);
  const Term mirrored =
      elementary::log(pi) - log_of(abs_of(compute(Sin{}, angle_from_pole(x)))) - y;
  return where((x < 0) * (x > -INFINITY), mirrored, y);
}

Term digamma_of(const Term& x) {
  const Term a = reflected(x);
  const Term z = a + 4;
  const Term series = polynomial(1 / (z * z), {1 / 240.0, -1 / 252.0, 1 / 120.0, -1 / 12.0, 0});
  const Term y = log_of(z) - 0.5 / z + series - (1 / (a + 3) + 1 / (a + 2) + 1 / (a + 1) + 1 / a);
  const Term angle = angle_from_pole(x);
  return y - keep_where(where(!angle, NAN, pi / tan_of(angle)), x < 0);
}

Term trigamma_of(const Term& x) {
  const Term a = reflected(x);
  const Term z = a + 4;
  const Term s = 1 / (z * z);
  Term y = polynomial(s, {5 / 66.0, -1 / 30.0, 1 / 42.0, -1 / 30.0, 1 / 6.0, 1}) / z + s / 2;
  for (int k = 3; k >= 0; --k) {
    const Term step = a + k;
    y = y + 1 / (step * step);
  }
  const Term ratio = pi / compute(Sin{}, angle_from_pole(x));
  return where(x < 0, ratio * ratio - y, y);
}

// (n, self)
Results polygamma_of(Call& c) {
  if (c.integer(0) != 0 && c.integer(0) != 1) {
    refuse("it has order {}, and only 0 and 1 are supported", c.integer(0));
  }
  const Fp32Scope fp32(c);
  return c.integer(0) == 0 ? digamma_of(operand(c, 1)) : trigamma_of(operand(c, 1));
}

Lowering from_kernel(const ElementwiseFunction& function) {
  return [=](Call& c) { return compute(function, operand(c, 0)); };
}

// The terms of a formula cancel, so half precision would leave few correct bits.
Lowering from_formula(Term (*formula)(const Term&)) {
  return [=](Call& c) {
    const Fp32Scope fp32(c);
    return formula(operand(c, 0));
  };
}

}  // namespace

Lowerings math_lowerings() {
  return {
      {"sqrt", from_kernel(Sqrt{})},
      {"rsqrt", from_kernel(InverseSqrt{})},
      {"hypot", hypotenuse},
      {"exp", from_kernel(Exp{})},
      {"expm1", from_kernel(Expm1{})},
      {"exp2", [](Call& c) { return compute(Raise{}, 2, operand(c, 0)); }},
      {"log", from_kernel(Log{})},
      {"log1p", from_kernel(Log1p{})},
      {"log2", from_formula(log2_of)},
      {"log10", from_formula([](const Term& x) { return log_of(x) / std::numbers::ln10; })},

      {"sin", from_kernel(Sin{})},
      {"cos", from_kernel(Cos{})},
      {"tan", from_formula(tan_of)},
      {"asin", from_formula([](const Term& x) { return compute(Atan2{}, x, other_leg(x)); })},
      {"acos", from_formula([](const Term& x) { return compute(Atan2{}, other_leg(x), x); })},
      {"atan", [](Call& c) { return compute(Atan2{}, operand(c, 0), 1); }},
      {"atan2", [](Call& c) { return compute(Atan2{}, operand(c, 0), operand(c, 1)); }},
      {"sinh", from_formula(sinh_of)},
      {"cosh", from_formula([](const Term& x) { return (exp_of(x) + exp_of(-x)) / 2; })},
      {"asinh", from_formula(asinh_of)},
      {"acosh", from_formula(acosh_of)},
      {"atanh", from_formula([](const Term& x) { return (log1p_of(x) - log1p_of(-x)) / 2; })},

      {"erf", from_kernel(Erf{})},
      {"erfc", from_formula(erfc_of)},
      {"special_erfcx", from_formula(erfcx_of)},
      {"erfinv", from_formula(erfinv_of)},
      {"lgamma", from_formula(lgamma_of)},
      {"digamma", from_formula(digamma_of)},
      {"polygamma", polygamma_of},
  };
}

}  // namespace lockstep::aten::pointwise
