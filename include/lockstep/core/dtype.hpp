#pragma once

#include <cstdint>
#include <string>

#include "lockstep/core/portable.hpp"

namespace lockstep {

// The element type of every array, in files, graphs and kernels. Files store names, never these
// numbers. A Boolean takes one byte, 0 or 1.
enum class DType { boolean, u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64 };

LOCKSTEP_PORTABLE constexpr bool is_integer(DType dtype) {
  return dtype >= DType::u8 && dtype <= DType::i64;
}

LOCKSTEP_PORTABLE constexpr bool is_float(DType dtype) {
  return dtype >= DType::f16;
}

LOCKSTEP_PORTABLE constexpr bool is_half(DType dtype) {
  return dtype == DType::f16 || dtype == DType::bf16;
}

int64_t byte_size(DType dtype);

// As NumPy and PyTorch spell it: "bool", "uint8", "bfloat16".
std::string dtype_name(DType dtype);

}  // namespace lockstep
