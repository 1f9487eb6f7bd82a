#pragma once

#include "data/image/image.hpp"
#include "data/source.hpp"
#include "lockstep/core/random.hpp"

namespace lockstep::data {

// Turns stored values into the model's: `scales_bytes` divides bytes by 255, and then every value
// becomes (value - mean) / deviation in float32. Each list has one number, or one per channel.
class Scaler {
 public:
  explicit Scaler(DType dtype, const std::vector<double>& mean = {},
                  const std::vector<double>& deviation = {}, bool scales_bytes = true);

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
  bool divides_by_255_;
  std::vector<Channel> channels_;
};

// Turns a stored sample into the model's input: crop, flip, resize and normalization.
class Transform {
 public:
  // Refuses options that do not fit the samples.
  Transform(const SourceInfo& source, const DataRequest& request);

  const Shape& output_shape() const { return output_shape_; }

  // Appends one sample's floats to `out`. The random choices depend only on the seed, the step and
  // the sample's position in the global batch.
  void append(const std::byte* stored, int64_t step, int64_t position,
              std::vector<std::byte>& out) const;

 private:
  // In the stored image's pixels. It may reach into the padding.
  struct Box {
    int64_t top;
    int64_t left;
    int64_t height;
    int64_t width;
  };

  Box choose_box(RandomSequence& random) const;
  Box choose_resized_box(RandomSequence& random) const;
  const std::byte* pixel(const std::byte* stored, int64_t channel, int64_t y, int64_t x) const;
  void convert_whole(const std::byte* stored, const RowWriter& write) const;
  void copy_box(const std::byte* stored, const Box& box, const RowWriter& write) const;
  void scale_box(const std::byte* stored, const Box& box, const RowWriter& write) const;

  Shape shape_;
  Shape output_shape_;
  int64_t item_bytes_;
  Scaler scaler_;
  Augmentation augmentation_;
  uint64_t key_;
};

}  // namespace lockstep::data
