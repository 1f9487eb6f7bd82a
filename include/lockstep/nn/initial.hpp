#pragma once

#include <cstdint>
#include <functional>
#include <span>

namespace lockstep {

// Gives a tensor its first values. The key comes from the seed and the tensor's name.
using Initial = std::function<void(std::span<float> values, uint64_t key)>;

Initial filled_with(float value);
Initial uniform_within(float spread);
Initial normal_with(double deviation);
// PyTorch's default for linear layers and convolutions.
Initial by_fan_in(int64_t fan_in);

}  // namespace lockstep
