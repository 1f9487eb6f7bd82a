#include "lockstep/formats/decode.hpp"

#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>

#include "lockstep/core/cast.hpp"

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

template <class Out, class Stored, auto value_of = std::identity{}>
void decode_as(const std::byte* stored, std::span<Out> out) {
  for (size_t i = 0; i < out.size(); ++i) {
    Stored bits;
    std::memcpy(&bits, stored + i * sizeof(bits), sizeof(bits));
    out[i] = cast_to<Out>(+value_of(bits));
  }
}

}  // namespace

template <class Out>
void decode(DType dtype, const std::byte* stored, std::span<Out> out) {
  // In the order of DType.
  static constexpr decltype(&decode_as<Out, float>) decoders[] = {
      decode_as<Out, uint8_t>,
      decode_as<Out, uint8_t>,
      decode_as<Out, uint16_t>,
      decode_as<Out, uint32_t>,
      decode_as<Out, uint64_t>,
      decode_as<Out, int8_t>,
      decode_as<Out, int16_t>,
      decode_as<Out, int32_t>,
      decode_as<Out, int64_t>,
      decode_as<Out, uint16_t, float16_value>,
      decode_as<Out, uint16_t, bfloat16_value>,
      decode_as<Out, float>,
      decode_as<Out, double>};
  decoders[static_cast<int>(dtype)](stored, out);
}

template void decode(DType, const std::byte*, std::span<float>);
template void decode(DType, const std::byte*, std::span<double>);
template void decode(DType, const std::byte*, std::span<int32_t>);
template void decode(DType, const std::byte*, std::span<int64_t>);

}  // namespace lockstep
