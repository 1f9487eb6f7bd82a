#pragma once

#include <cstdint>

#include "lockstep/core/dtype.hpp"

namespace lockstep {

// Both round to the nearest, ties to even. They overflow to infinity and keep a NaN.

LOCKSTEP_PORTABLE float rounded_to_bf16(float value) {
  const auto bits = same_bits<uint32_t>(value);
  const auto nearest = same_bits<float>((bits + 0x7fffU + ((bits >> 16) & 1)) & 0xffff0000U);
  return (bits & 0x7fffffffU) > 0x7f800000U ? value : nearest;
}

LOCKSTEP_PORTABLE float rounded_to_fp16(float value) {
  constexpr uint32_t infinity = 0x7f800000U;
  const auto bits = same_bits<uint32_t>(value);
  const auto size = same_bits<float>(bits & 0x7fffffffU);
  // Adding 2^13 times the leading power of two pushes the 13 spare bits out. Below 2^-14 the
  // format is subnormal, and its steps stay at 2^-24.
  const auto power = same_bits<float>(bits & infinity);
  const float pusher = (power < 0x1p-14F ? 0x1p-14F : power) * 0x1p13F;
  const float nearest = size >= 65520.0F ? same_bits<float>(infinity) : (size + pusher) - pusher;
  return same_bits<float>(same_bits<uint32_t>(nearest) | (bits & 0x80000000U));
}

LOCKSTEP_PORTABLE float rounded_to(DType dtype, float value) {
  if (dtype == DType::f32) {
    return value;
  }
  return dtype == DType::bf16 ? rounded_to_bf16(value) : rounded_to_fp16(value);
}

}  // namespace lockstep
