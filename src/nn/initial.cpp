#include "lockstep/nn/initial.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "lockstep/core/random.hpp"

namespace lockstep {

Initial filled_with(float value) {
  return [value](std::span<float> values, uint64_t /*key*/) { std::ranges::fill(values, value); };
}

Initial uniform_within(float spread) {
  return [spread](std::span<float> values, uint64_t key) {
    RandomSequence random(key);
    std::ranges::generate(values, [&] { return random.uniform(-spread, spread); });
  };
}

// Box and Muller's method, which makes two values from two words.
Initial normal_with(double deviation) {
  return [deviation](std::span<float> values, uint64_t key) {
    RandomSequence random(key);
    for (size_t i = 0; i < values.size(); i += 2) {
      const double radius = deviation * std::sqrt(-2 * std::log((random.word() + 0.5) * 0x1p-32));
      const double angle = 2 * std::numbers::pi * random.word() * 0x1p-32;
      values[i] = static_cast<float>(radius * std::cos(angle));
      if (i + 1 < values.size()) {
        values[i + 1] = static_cast<float>(radius * std::sin(angle));
      }
    }
  };
}

Initial by_fan_in(int64_t fan_in) {
  return uniform_within(static_cast<float>(1 / std::sqrt(static_cast<double>(fan_in))));
}

}  // namespace lockstep
