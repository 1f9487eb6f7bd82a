#include "lockstep/nn/init.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "lockstep/core/random.hpp"

namespace lockstep {

Initial constant_init(float value) {
  return [value](std::span<float> values, uint64_t /*key*/) { std::ranges::fill(values, value); };
}

Initial uniform_init(float bound) {
  return [bound](std::span<float> values, uint64_t key) {
    RandomSequence random(key);
    std::ranges::generate(values, [&] { return random.uniform(-bound, bound); });
  };
}

// The Box-Muller transform, which makes two values from two random words.
Initial normal_init(double stddev) {
  return [stddev](std::span<float> values, uint64_t key) {
    RandomSequence random(key);
    for (size_t i = 0; i < values.size(); i += 2) {
      const double radius = stddev * std::sqrt(-2 * std::log((random.word() + 0.5) * 0x1p-32));
      const double angle = 2 * std::numbers::pi * random.word() * 0x1p-32;
      values[i] = static_cast<float>(radius * std::cos(angle));
      if (i + 1 < values.size()) {
        values[i + 1] = static_cast<float>(radius * std::sin(angle));
      }
    }
  };
}

Initial fan_in_init(int64_t fan_in) {
  return uniform_init(static_cast<float>(1 / std::sqrt(static_cast<double>(fan_in))));
}

}  // namespace lockstep
