#pragma once

// The 16-bit formats as raw bits.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "lockstep/core/half.hpp"

namespace lockstep::cuda {

LOCKSTEP_PORTABLE float from_bits(DType dtype, uint16_t bits) {
  if (dtype == DType::bf16) {
    return same_bits<float>(uint32_t{bits} << 16);
  }
  return __half2float(__half_raw{bits});
}

// Rounds as rounded_to() does.
LOCKSTEP_PORTABLE uint16_t to_bits(DType dtype, float value) {
  if (dtype == DType::bf16) {
    return __nv_bfloat16_raw(__float2bfloat16_rn(value)).x;
  }
  return __half_raw(__float2half_rn(value)).x;
}

}  // namespace lockstep::cuda
