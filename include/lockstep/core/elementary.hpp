#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "lockstep/core/portable.hpp"

// The C library's transcendental functions round differently from one version and processor to the
// next. These use only operations that IEEE 754 defines exactly, so they give the same bits
// everywhere. They have C's special cases, and are within a few units in the last place.
// The float versions have no branches, so that loops over them vectorise.

namespace lockstep::elementary {

double exp(double x);
double expm1(double x);
double log(double x);
double log1p(double x);
double pow(double x, double y);  // exact where the result is representable
double sin(double x);
double cos(double x);
double atan2(double y, double x);
double tanh(double x);
double erf(double x);

namespace detail {

// 1 / first + z / (first + 2) + z^2 / (first + 4) + ... up to the divisor `last`.
template <int first, int last>
inline double odd_series(double z) {
  if constexpr (first == last) {
    return 1.0 / first;
  } else {
    return 1.0 / first + z * odd_series<first + 2, last>(z);
  }
}

template <int n>
inline constexpr double factorial = factorial<n - 1>* n;
template <>
inline constexpr double factorial<0> = 1;

// 1 / first! + z / (first + step)! + ... up to the divisor last!.
template <int first, int last, int step = 1>
inline double factorial_series(double z) {
  if constexpr (first == last) {
    return 1 / factorial<first>;
  } else {
    return 1 / factorial<first> + z * factorial_series<first + step, last, step>(z);
  }
}

// x = 2^exponent (1 + fraction), with 1 + fraction between sqrt(1/2) and sqrt(2).
template <class T>
struct NearOne {
  T exponent;
  T fraction;
};

inline NearOne<float> near_one(float x) {
  constexpr uint32_t root_of_half = 0x3f3504f3;
  const bool is_subnormal = x < 0x1p-126F;
  const uint32_t above = same_bits<uint32_t>(is_subnormal ? x * 0x1p23F : x) - root_of_half;
  return {static_cast<float>(static_cast<int32_t>(above) >> 23) - (is_subnormal ? 23.F : 0),
          same_bits<float>((above & 0x7fffffU) + root_of_half) - 1};
}

// log(x), given a value that is right if x is positive and finite.
template <class T>
inline T complete_log(T x, T ordinary) {
  const T unbounded = x < INFINITY ? ordinary : x;
  const T undefined = x == 0 ? -INFINITY : NAN;
  return x <= 0 ? undefined : unbounded;
}

// pow(x, y), given exp(y log|x|).
template <class T>
inline T complete_pow(T x, T y, T power) {
  const T magnitude = std::fabs(x) == 1 ? 1 : power;
  const T integer_power = std::rint(y / 2) == y / 2 ? magnitude : std::copysign(magnitude, x);
  const T of_negative = x == -INFINITY ? magnitude : NAN;
  const T fractional_power = x < 0 ? of_negative : magnitude;
  const T result = std::rint(y) == y ? integer_power : fractional_power;
  return y == 0 ? 1 : result;
}

// Symmetries bring the tangent below tan(pi / 8), where its series is summed up to the power
// `last`.
template <int last>
inline double atan2_by_series(double y, double x) {
  using std::numbers::pi;
  const bool is_steep = std::fabs(y) > std::fabs(x);
  const double small = std::fabs(is_steep ? x : y);
  const double large = std::fabs(is_steep ? y : x);
  const double quotient = small / large;
  const double diagonal = large == 0 ? 0 : 1;  // for 0 / 0 and infinity / infinity
  const double slope = small == large ? diagonal : quotient;
  const bool is_turned = slope > std::numbers::sqrt2 - 1;
  const double turned = (slope - 1) / (slope + 1);
  const double t = is_turned ? turned : slope;
  const double octant = (is_turned ? pi / 4 : 0) + (t - t * (t * t) * odd_series<3, last>(-t * t));
  const double quadrant = is_steep ? pi / 2 - octant : octant;
  return std::copysign(std::copysign(1.0, x) < 0 ? pi - quadrant : quadrant, y);
}

}  // namespace detail

// log(1 + f) = 2 artanh(s) for s = f / (2 + f).
inline float log(float x) {
  const auto [n, f] = detail::near_one(x);
  const float s = f / (2 + f);
  const float z = s * s;
  const float series = z * (2 / 3.0F + z * (2 / 5.0F + z * (2 / 7.0F + z * (2 / 9.0F))));
  return detail::complete_log(x, n * 0.693359375F + ((f - s * (f - series)) - n * 2.12194440e-4F));
}

// The quotient makes up for the rounding of 1 + x.
inline float log1p(float x) {
  const float sum = 1 + x;
  const float lost = (x - (sum - 1)) / sum;
  const float result = log(sum) + (std::fabs(lost) < 1 ? lost : 0.0F);
  return x == 0 ? x : result;
}

// 2^(y log2|x|) in double, to about 32 bits.
inline float pow(float x, float y) {
  constexpr double shifter = 0x1.8p52 + 1023;  // adding it leaves a biased exponent in the low bits
  const auto [n, f] = detail::near_one(std::fabs(x));
  const double s = f / (2.0 + f);
  const double log2 = n + 2 * std::numbers::log2e * s * detail::odd_series<1, 13>(s * s);
  double t = y * detail::complete_log<double>(std::fabs(x), log2);
  t = t < -200 ? -200 : t;
  t = t > 200 ? 200 : t;
  const double shifted = t + shifter;
  const double rest = (t - (shifted - shifter)) * std::numbers::ln2;
  const auto scale = same_bits<double>(same_bits<uint64_t>(shifted) << 52);
  return detail::complete_pow(x, y,
                              static_cast<float>(detail::factorial_series<0, 9>(rest) * scale));
}

inline float atan2(float y, float x) {
  return static_cast<float>(detail::atan2_by_series<21>(y, x));
}

}  // namespace lockstep::elementary
