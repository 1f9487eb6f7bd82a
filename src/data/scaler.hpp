#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "lockstep/core/dtype.hpp"

namespace lockstep::data {

// Turns stored values into the model's: bytes are divided by 255, and then every value becomes
// (value - mean) / deviation in float32. Each list has one number, or one per channel.
class Scaler {
 public:
  explicit Scaler(DType dtype, const std::vector<double>& mean = {},
                  const std::vector<double>& deviation = {});

  bool is_per_channel() const { return channels_.size() > 1; }
  void convert(int64_t channel, const std::byte* stored, std::span<float> out) const;
  // The value of padding: what a stored 0 becomes.
  float padding_value(int64_t channel) const { return of(channel).normalized(0); }

 private:
  struct Channel {
    float mean;
    float deviation;

    float normalized(float value) const { return (value - mean) / deviation; }
  };

  const Channel& of(int64_t channel) const { return channels_[is_per_channel() ? channel : 0]; }

  DType dtype_;
  std::vector<Channel> channels_;
};

}  // namespace lockstep::data
