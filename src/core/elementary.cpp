#include "lockstep/core/elementary.hpp"

#include <algorithm>

namespace lockstep::elementary {
namespace {

using detail::factorial_series;
using detail::odd_series;

// A double-double: the unevaluated sum high + low, with about 106 bits.
struct Wide {
  double high;
  double low = 0;
};

// Knuth's two-sum.
Wide exact_sum(double a, double b) {
  const double sum = a + b;
  const double b_part = sum - a;
  return {sum, (a - (sum - b_part)) + (b - b_part)};
}

Wide operator+(Wide a, Wide b) {
  const Wide sum = exact_sum(a.high, b.high);
  return exact_sum(sum.high, sum.low + (a.low + b.low));
}

Wide operator*(Wide a, Wide b) {
  const double product = a.high * b.high;
  return {product, std::fma(a.high, b.high, -product) + (a.high * b.low + a.low * b.high)};
}

Wide operator/(double a, Wide b) {
  const double quotient = a / b.high;
  return {quotient, (std::fma(-quotient, b.high, a) - quotient * b.low) / b.high};
}

// The high part has 40 bits, so its product with an exponent is exact.
constexpr Wide ln2 = {0x1.62e42fefa2000p-1, 0x1.9ef35793c7673p-41};
constexpr Wide half_pi = {0x1.921fb54442d18p+0, 0x1.1a62633145c07p-54};

// 2^exponent * mantissa
struct Scaled {
  int exponent;
  Wide mantissa;
};

// exp(x) = 2^n exp(r), with |r| at most ln(2) / 2. |x| must be below 2000.
Scaled scaled_exp(Wide x) {
  const double n = std::rint(x.high * std::numbers::log2e);
  const auto [r, r_low] = exact_sum(x.high - n * ln2.high, x.low - n * ln2.low);
  const Wide linear = exact_sum(1, r);
  const double rest = r * r * factorial_series<2, 14>(r) + r_low * linear.high;
  return {static_cast<int>(n), {linear.high, linear.low + rest}};
}

double exp_of_wide(Wide x) {
  if (!(std::fabs(x.high) < 1000)) {
    return x.high < 0 ? 0 : x.high * INFINITY;
  }
  const auto [exponent, mantissa] = scaled_exp(x);
  return std::ldexp(mantissa.high + mantissa.low, exponent);
}

detail::NearOne<double> near_one(double x) {
  constexpr uint64_t root_of_half = 0x3fe6a09e667f3bcd;
  const bool is_subnormal = x < 0x1p-1022;
  const uint64_t above = same_bits<uint64_t>(is_subnormal ? x * 0x1p52 : x) - root_of_half;
  return {static_cast<double>((static_cast<int64_t>(above) >> 52) - (is_subnormal ? 52 : 0)),
          same_bits<double>((above << 12 >> 12) + root_of_half) - 1};
}

// To about 70 bits, because pow() magnifies the error up to 745 times. x is positive and finite.
Wide wide_log(double x) {
  const auto [n, f] = near_one(x);
  const Wide s = f / exact_sum(2, f);
  const Wide z = s * s;
  const Wide tail = 1 / Wide{5} + z * Wide{odd_series<7, 29>(z.high)};
  const Wide artanh = s + s * z * (1 / Wide{3} + z * tail);
  return Wide{n * ln2.high, n * ln2.low} + (artanh + artanh);
}

// quarters * pi / 2 + rest, with |rest| at most pi / 4.
struct Angle {
  int quarters;
  Wide rest;
};

// Payne and Hanek's reduction. With x = m 2^e for an integer m, the fraction of x / (2 pi) depends
// only on the bits of 1 / (2 pi) from place e on. x is finite and not negative.
Angle reduce_angle(double x) {
  // 1 / (2 pi), with the binary point after the first word.
  static constexpr uint64_t inverse_turn[] = {
      0x0000000000000000, 0x28be60db9391054a, 0x7f09d5f47d4d3770, 0x36d8a5664f10e410,
      0x7f9458eaf7aef158, 0x6dc91b8e909374b8, 0x01924bba82746487, 0x3f877ac72c4a69cf,
      0xba208d7d4baed121, 0x3a671c09ad17df90, 0x4e64758e60d4ce7d, 0x272117e2ef7e4a0e,
      0xc7fe25fff7816603, 0xfbcbc462d6829b47, 0xdb4d9fb3c9f2c26d, 0xd3d18fd9a797fa8b,
      0x5d49eeb1faf97c5e, 0xcf41ce7de294a4ba, 0x9afed7ec47e35742, 0x1580cc11bf1edaea};
  if (x <= half_pi.high / 2) {
    return {0, {x}};
  }
  const auto bits = same_bits<uint64_t>(x);
  const __uint128_t m = (bits << 12 >> 12) | uint64_t{1} << 52;
  const uint64_t first_bit = (bits >> 52) - 1075 + 64;
  const auto window = [&](uint64_t word) {
    const uint64_t* pair = inverse_turn + first_bit / 64 + word;
    return (__uint128_t{pair[0]} << 64 | pair[1]) << first_bit % 64 >> 64;
  };
  const __uint128_t turns = (m * window(0) << 64) + m * window(1) + (m * window(2) >> 64);
  // The signed fraction of a quarter turn, in three pieces that convert exactly.
  const auto fraction = static_cast<__int128_t>(turns << 2);
  const auto piece = [](__int128_t part) {
    return static_cast<double>(static_cast<int64_t>(part));
  };
  Wide rest = exact_sum(piece(fraction >> 76) * 0x1p-52,
                        piece(fraction >> 24 & 0xfffffffffffff) * 0x1p-104);
  rest.low += piece(fraction & 0xffffff) * 0x1p-128;
  return {static_cast<int>(turns >> 126) + (fraction < 0 ? 1 : 0), rest * half_pi};
}

// sin(|x| + quarters * pi / 2)
double shifted_sin(double x, int quarters) {
  if (!std::isfinite(x)) {
    return NAN;
  }
  const Angle angle = reduce_angle(std::fabs(x));
  const auto [r, r_low] = angle.rest;
  const double z = r * r;
  quarters += angle.quarters;
  double value = 0;
  if (quarters % 2 == 0) {
    value = r + (r_low * (1 - z / 2) - r * z * factorial_series<3, 17, 2>(-z));
  } else {
    const Wide parabola = exact_sum(1, -z / 2);
    value = parabola.high + (parabola.low + (z * z * factorial_series<4, 18, 2>(-z) - r * r_low));
  }
  return quarters % 4 < 2 ? value : -value;
}

}  // namespace

double exp(double x) {
  return exp_of_wide({x});
}

double expm1(double x) {
  if (!(std::fabs(x) < 40)) {
    return exp(x) - 1;
  }
  const auto [exponent, mantissa] = scaled_exp({x});
  const double scale = std::ldexp(1.0, exponent);
  return std::copysign((mantissa.high * scale - 1) + mantissa.low * scale, x);
}

// log(1 + f) = 2 artanh(s) for s = f / (2 + f), and 2 s = f - s f.
double log(double x) {
  const auto [n, f] = near_one(x);
  const double s = f / (2 + f);
  const double series = 2 * (s * s) * odd_series<3, 23>(s * s);
  return detail::complete_log(x, n * ln2.high + (f - (s * (f - series) - n * ln2.low)));
}

double log1p(double x) {
  const auto [sum, lost] = exact_sum(1, x);
  return std::copysign(log(sum) + (sum > 0 && sum < INFINITY ? lost / sum : 0), x);
}

double pow(double x, double y) {
  const double base = std::fabs(x);
  const Wide logarithm = base > 0 && base < INFINITY ? wide_log(base) : Wide{log(base)};
  return detail::complete_pow(x, y, exp_of_wide(logarithm * Wide{y}));
}

double sin(double x) {
  return shifted_sin(x, std::signbit(x) ? 2 : 0);
}

double cos(double x) {
  return shifted_sin(x, 1);
}

double atan2(double y, double x) {
  return detail::atan2_by_series<43>(y, x);
}

double tanh(double x) {
  const double power = expm1(std::min(2 * std::fabs(x), 80.0));
  return std::copysign(power / (power + 2), x);
}

// Formulas 7.1.6 (a series of positive terms) and 7.1.14 (a continued fraction for 1 - erf) of
// Abramowitz and Stegun.
double erf(double x) {
  const double a = std::min(std::fabs(x), 10.0);
  const double density = std::numbers::inv_sqrtpi * exp(-a * a);
  if (a < 1.5) {
    double series = 1;
    for (int n = 28; n > 0; --n) {
      series = 1 + series * (a * a / (n + 0.5));
    }
    return x * (2 * density * series);
  }
  double fraction = a;
  for (int n = 90; n > 0; --n) {
    fraction = a + 0.5 * n / fraction;
  }
  return std::copysign(1 - density / fraction, x);
}

}  // namespace lockstep::elementary
