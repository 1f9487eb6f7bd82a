#pragma once

#include <span>
#include <vector>

#include "data/element.hpp"

namespace lockstep::data {

// Turns stored values into the model's: bytes are divided by 255, and then every value becomes
// (value - mean) / deviation in float32. Each list has one number, or one per channel.
class Scaler {
 public:
  explicit Scaler(DType element, const std::vector<double>& mean = {},
                  const std::vector<double>& deviation = {});

  bool is_per_channel() const { return channels_.size() > 1; }
  void convert(int64_t channel, const std::byte* stored, std::span<float> out) const;
  // What a stored 0 becomes.
  float black(int64_t channel) const { return of(channel).standardised(0); }

 private:
  struct Channel {
    float mean;
    float deviation;

    float standardised(float value) const { return (value - mean) / deviation; }
  };

  const Channel& of(int64_t channel) const { return channels_[is_per_channel() ? channel : 0]; }

  DType element_;
  std::vector<Channel> channels_;
};

}  // namespace lockstep::data
