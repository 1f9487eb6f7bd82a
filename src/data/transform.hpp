#pragma once

#include <optional>
#include <utility>

#include "data/geometry.hpp"
#include "data/image/image.hpp"

namespace lockstep::data {

// Turns stored values into the model's: (value / divisor - mean) / deviation, in float32. Each list
// has one number, or one per channel.
class Scaler {
 public:
  Scaler(DType dtype, double divisor, const std::vector<double>& mean = {},
         const std::vector<double>& deviation = {});

  int64_t channels() const { return std::ssize(channels_); }
  bool is_per_channel() const { return channels_.size() > 1; }
  void convert(int64_t channel, const std::byte* stored, std::span<float> out) const;
  // What convert() makes of each stored byte: {channels or 1, 256}. For u8 only.
  Tensor byte_values() const;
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
  float divisor_;
  std::vector<Channel> channels_;
};

// With the field's divisor, --mean and --std. Refuses lists that do not fit its channels.
Scaler normalizing_scaler(const Field& field, const DataRecipe& recipe);

// DataInfo::byte_values for a grain's first field.
std::optional<Tensor> byte_values(const Field& samples, const Scaler& scaler);

// Turns one stored field of a sample into what the model gets: crop, flips, resize and scaling.
class Transform {
 public:
  // Refuses a field that looks like an image, but cannot move with the samples' pixels.
  Transform(const Field& field, Scaler scaler, const Geometry& geometry,
            const DataRequest& request);

  const Shape& output_shape() const { return output_shape_; }
  bool follows_crop() const { return zoom_ > 0; }

  const Scaler& scaler() const { return scaler_; }

  // The stored pixels that a crop uses, if they are a box of the field's last two axes.
  std::optional<Box> needed_box(const Crop& crop) const;

  // Each appends one sample to `out`: values are interpolated, and integers never mix. A resize of
  // u8 is rounded to u8, as in Pillow, so append() gives append_unscaled()'s bytes, scaled.
  void append(const std::byte* stored, const Crop& crop, std::vector<std::byte>& out) const;
  void append_unscaled(const std::byte* stored, const Crop& crop,
                       std::vector<std::byte>& out) const;  // for u8 only
  void append_integers(std::span<const int32_t> stored, const Crop& crop, int32_t padding,
                       std::vector<std::byte>& out) const;

 private:
  void reorient(const Crop& crop, int64_t value_bytes, std::vector<std::byte>& out) const;
  int64_t channel_of(int64_t plane) const { return plane / planes_per_channel_; }
  void append_cropped(const std::byte* stored, const Crop& crop, std::vector<std::byte>& out) const;
  Box zoomed(const Box& box) const;
  bool moves_pixels(const Crop& crop) const;
  std::pair<int64_t, int64_t> columns_within(const Box& box) const;
  const std::byte* pixel(const std::byte* stored, int64_t channel, int64_t y, int64_t x) const;
  void convert_whole(const std::byte* stored, const RowWriter& write) const;
  void copy_box(const std::byte* stored, const Box& box, const RowWriter& write) const;
  void scale_box(const std::byte* stored, const Box& box, const Scaler& scaler,
                 const RowWriter& write) const;

  Shape shape_;  // {planes, height, width} for a field that follows the crop
  Shape output_shape_;
  DType dtype_;
  Scaler scaler_;
  int64_t zoom_;
  int64_t height_ = 0;  // of a plane after the crop
  int64_t width_ = 0;
  int64_t depth_ = 1;  // of a volume that follows the samples'
  int64_t planes_per_channel_ = 1;
};

}  // namespace lockstep::data
