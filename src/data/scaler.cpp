#include "data/scaler.hpp"

#include <algorithm>

#include "lockstep/formats/decode.hpp"

namespace lockstep::data {
namespace {

float entry(const std::vector<double>& list, size_t channel, double absent) {
  return static_cast<float>(list.empty() ? absent : list[list.size() == 1 ? 0 : channel]);
}

// Bit for bit byte / 255.0F, without the slow division: the first product is exact, and the second
// adds the remainder.
float over_255(std::byte byte) {
  const auto value = static_cast<float>(byte);
  return value * 0x1.0101p-8F + value * 0x1.0101p-32F;
}

}  // namespace

Scaler::Scaler(DType dtype, const std::vector<double>& mean, const std::vector<double>& deviation)
    : dtype_(dtype), channels_(std::max({mean.size(), deviation.size(), size_t{1}})) {
  for (size_t index = 0; index < channels_.size(); ++index) {
    channels_[index] = {entry(mean, index, 0), entry(deviation, index, 1)};
  }
}

// Most of the loader's time goes here. Wider vectors round each value as narrow ones do.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__)
[[gnu::target_clones("avx2", "default")]]
#endif
void Scaler::convert(int64_t channel, const std::byte* stored, std::span<float> out) const {
  const Channel scale = of(channel);
  if (dtype_ == DType::u8) {
    std::transform(stored, stored + out.size(), out.begin(),
                   [scale](std::byte byte) { return scale.normalized(over_255(byte)); });
    return;
  }
  decode(dtype_, stored, out);
  if (scale.mean != 0 || scale.deviation != 1) {
    std::ranges::transform(out, out.begin(),
                           [scale](float value) { return scale.normalized(value); });
  }
}

}  // namespace lockstep::data
