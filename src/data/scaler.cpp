#include "data/scaler.hpp"

#include <algorithm>

namespace lockstep::data {
namespace {

float entry(const std::vector<double>& list, size_t channel, double absent) {
  return static_cast<float>(list.empty() ? absent : list[list.size() == 1 ? 0 : channel]);
}

// The very bits of byte / 255.0F, without the slow division: the first product is exact, and the
// second adds what it lacks.
float over_255(std::byte byte) {
  const auto value = static_cast<float>(byte);
  return value * 0x1.0101p-8F + value * 0x1.0101p-32F;
}

}  // namespace

Scaler::Scaler(DType element, const std::vector<double>& mean, const std::vector<double>& deviation)
    : element_(element), channels_(std::max({mean.size(), deviation.size(), size_t{1}})) {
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
  if (element_ == DType::u8) {
    std::transform(stored, stored + out.size(), out.begin(),
                   [scale](std::byte byte) { return scale.standardised(over_255(byte)); });
    return;
  }
  decode(element_, stored, out);
  if (scale.mean != 0 || scale.deviation != 1) {
    std::transform(out.begin(), out.end(), out.begin(),
                   [scale](float value) { return scale.standardised(value); });
  }
}

}  // namespace lockstep::data
