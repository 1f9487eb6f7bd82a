#include "data/element.hpp"

#include <cstring>

#include "lockstep/core/error.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

struct Half {
  uint16_t bits;
  explicit operator double() const { return half_to_float(bits); }
  explicit operator float() const { return half_to_float(bits); }
};

template <class Stored, class Out>
void decode_as(const std::byte* stored, std::span<Out> out) {
  for (size_t i = 0; i < out.size(); ++i) {
    Stored value;
    std::memcpy(&value, stored + i * sizeof(value), sizeof(value));
    out[i] = static_cast<Out>(value);
  }
}

template <class Out>
void decode_any(DType element, const std::byte* stored, std::span<Out> out) {
  // In the order of DType.
  static constexpr void (*decoders[])(const std::byte*, std::span<Out>) = {decode_as<uint8_t>,
                                                                           decode_as<uint8_t>,
                                                                           decode_as<uint16_t>,
                                                                           decode_as<uint32_t>,
                                                                           decode_as<uint64_t>,
                                                                           decode_as<int8_t>,
                                                                           decode_as<int16_t>,
                                                                           decode_as<int32_t>,
                                                                           decode_as<int64_t>,
                                                                           decode_as<Half>,
                                                                           nullptr,
                                                                           decode_as<float>,
                                                                           decode_as<double>};
  decoders[static_cast<int>(element)](stored, out);
}

}  // namespace

DType element_of(char kind, int64_t bytes, const std::string& place) {
  for (const DType dtype :
       {DType::boolean, DType::u8, DType::u16, DType::u32, DType::u64, DType::i8, DType::i16,
        DType::i32, DType::i64, DType::f16, DType::f32, DType::f64}) {
    if (dtype_name(dtype)[0] == kind && byte_size(dtype) == bytes) {
      return dtype;
    }
  }
  refuse(
      "{} does not hold plain numbers: save it as booleans, integers, or floats of 16 to 64 bits, "
      "and class names as their numbers",
      place);
}

void decode(DType element, const std::byte* stored, std::span<float> out) {
  decode_any(element, stored, out);
}

void decode(DType element, const std::byte* stored, std::span<double> out) {
  decode_any(element, stored, out);
}

}  // namespace lockstep::data
