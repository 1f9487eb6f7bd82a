#include "lockstep/formats/decode.hpp"

#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little, "as the files that we read and write");

float float16_value(uint16_t bits) {
  const uint32_t exponent = (bits >> 10) & 0x1F;
  const uint32_t fraction = bits & 0x3FF;
  const uint32_t wide_exponent = exponent == 0x1F ? 0xFF : exponent + 127 - 15;
  const float magnitude = exponent == 0
                              ? static_cast<float>(fraction) * 0x1p-24F
                              : std::bit_cast<float>(wide_exponent << 23 | fraction << 13);
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

float bfloat16_value(uint16_t bits) {
  return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16);
}

template <class Stored, auto value_of = std::identity{}, class Out>
void decode_as(const std::byte* stored, std::span<Out> out) {
  for (size_t i = 0; i < out.size(); ++i) {
    Stored bits;
    std::memcpy(&bits, stored + i * sizeof(bits), sizeof(bits));
    out[i] = static_cast<Out>(+value_of(bits));
  }
}

}  // namespace

template <class Out>
void decode(DType dtype, const std::byte* stored, std::span<Out> out) {
  switch (dtype) {
    case DType::boolean:
    case DType::u8:
      return decode_as<uint8_t>(stored, out);
    case DType::u16:
      return decode_as<uint16_t>(stored, out);
    case DType::u32:
      return decode_as<uint32_t>(stored, out);
    case DType::u64:
      return decode_as<uint64_t>(stored, out);
    case DType::i8:
      return decode_as<int8_t>(stored, out);
    case DType::i16:
      return decode_as<int16_t>(stored, out);
    case DType::i32:
      return decode_as<int32_t>(stored, out);
    case DType::i64:
      return decode_as<int64_t>(stored, out);
    case DType::f16:
      return decode_as<uint16_t, float16_value>(stored, out);
    case DType::bf16:
      return decode_as<uint16_t, bfloat16_value>(stored, out);
    case DType::f32:
      return decode_as<float>(stored, out);
    case DType::f64:
      return decode_as<double>(stored, out);
  }
}

template void decode(DType, const std::byte*, std::span<float>);
template void decode(DType, const std::byte*, std::span<double>);
template void decode(DType, const std::byte*, std::span<int32_t>);
template void decode(DType, const std::byte*, std::span<int64_t>);

}  // namespace lockstep
