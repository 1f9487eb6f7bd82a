#pragma once

#include <cmath>
#include <cstdint>

#include "lockstep/core/portable.hpp"

// Logarithms in plain arithmetic, which the compiler can vectorise.

namespace lockstep::cpu {

// x = 2^n m with m between sqrt(1/2) and sqrt(2), and ln(m) = 2 artanh(s) for s = (m-1) / (m+1).
inline float logarithm(float x) {
  constexpr int32_t root_of_half = 0x3f3504f3;
  const bool is_subnormal = x < 0x1p-126F;
  const uint32_t above = same_bits<uint32_t>(is_subnormal ? x * 0x1p23F : x) - root_of_half;
  const float n = static_cast<float>(static_cast<int32_t>(above) >> 23) - (is_subnormal ? 23.F : 0);
  const float f = same_bits<float>((above & 0x7fffffU) + root_of_half) - 1;
  const float s = f / (2 + f);
  const float z = s * s;
  const float series = z * (2 / 3.0F + z * (2 / 5.0F + z * (2 / 7.0F + z * (2 / 9.0F))));
  const float result = n * 0.693359375F + ((f - s * (f - series)) - n * 2.12194440e-4F);
  const float unbounded = x < INFINITY ? result : x;
  const float undefined = x == 0 ? -INFINITY : NAN;
  return x <= 0 ? undefined : unbounded;
}

// The quotient makes up for the rounding of 1 + x.
inline float logarithm_of_one_plus(float x) {
  const float sum = 1 + x;
  const float lost = (x - (sum - 1)) / sum;
  return logarithm(sum) + (std::fabs(lost) < 1 ? lost : 0.0F);
}

}  // namespace lockstep::cpu
