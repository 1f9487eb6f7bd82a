#pragma once

#include <cstdint>
#include <functional>
#include <span>

namespace lockstep {

// Fills a tensor with its initial values. The random key comes from the seed and the tensor's name.
using Initial = std::function<void(std::span<float> values, uint64_t key)>;

Initial constant_init(float value);
Initial uniform_init(float bound);  // between -bound and bound
Initial normal_init(double stddev);
// PyTorch's default for linear layers and convolutions.
Initial fan_in_init(int64_t fan_in);

}  // namespace lockstep
