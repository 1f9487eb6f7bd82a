#include "data/transform.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "data/avx2_clone.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/decode.hpp"

namespace lockstep::data {
namespace {

// As zoom_between(), and 0 for a field that stays as it is.
int64_t zoom_of(const Field& field, const Geometry& geometry, const DataRequest& request) {
  const Shape& image = geometry.shape();
  const Shape& shape = field.shape;
  if (!geometry.moves_pixels() || shape.empty() ||
      (field.role == Role::target && request.recipe.fixed_targets)) {
    return 0;
  }
  const int64_t zoom = zoom_between(shape, image);
  if (zoom == 0 && geometry.augments() && shape.size() > 1 && shape.end()[-2] > 1 &&
      shape.back() > 1) {
    refuse(
        "--augment moves the pixels of the {} images in {}, but cannot move its {} of shape {} "
        "with them; save them at the images' size or a multiple, with the channels first{}",
        shape_text(image), request.recipe.path, field.role == Role::target ? "targets" : field.name,
        shape_text(shape),
        field.role == Role::target ? ", or give --fixed-targets if they are not images" : "");
  }
  return zoom;
}

// Bit for bit byte / 255.0F, without the slow division: the first product is exact, and the second
// adds the remainder.
float over_255(std::byte byte) {
  const auto value = static_cast<float>(byte);
  return value * 0x1.0101p-8F + value * 0x1.0101p-32F;
}

void append_bytes(std::span<const std::byte> bytes, std::vector<std::byte>& out) {
  out.insert(out.end(), bytes.begin(), bytes.end());
}

LOCKSTEP_AVX2_CLONE
void flip_row(std::span<float> row) {
  for (size_t x = 0; x < row.size() / 2; ++x) {
    std::swap(row[x], row[row.size() - 1 - x]);
  }
}

}  // namespace

Scaler::Scaler(DType dtype, double divisor, const std::vector<double>& mean,
               const std::vector<double>& deviation)
    : dtype_(dtype),
      divisor_(static_cast<float>(divisor)),
      channels_(std::max({mean.size(), deviation.size(), size_t{1}})) {
  const auto entry = [](const std::vector<double>& list, size_t channel, double absent) {
    return static_cast<float>(list.empty() ? absent : list[list.size() == 1 ? 0 : channel]);
  };
  for (size_t index = 0; index < channels_.size(); ++index) {
    channels_[index] = {entry(mean, index, 0), entry(deviation, index, 1)};
  }
}

LOCKSTEP_AVX2_CLONE
void Scaler::convert(int64_t channel, const std::byte* stored, std::span<float> out) const {
  const Channel scale = of(channel);
  if (dtype_ == DType::u8 && divisor_ == 255) {
    std::transform(stored, stored + out.size(), out.begin(),
                   [scale](std::byte byte) { return scale.normalized(over_255(byte)); });
    return;
  }
  if (dtype_ == DType::u8) {
    std::transform(stored, stored + out.size(), out.begin(),
                   [](std::byte byte) { return static_cast<float>(byte); });
  } else {
    decode(dtype_, stored, out);
  }
  if (const float divisor = divisor_; divisor != 1) {
    std::ranges::transform(out, out.begin(), [divisor](float value) { return value / divisor; });
  }
  if (scale.mean != 0 || scale.deviation != 1) {
    std::ranges::transform(out, out.begin(),
                           [scale](float value) { return scale.normalized(value); });
  }
}

Tensor Scaler::byte_values() const {
  std::array<uint8_t, 256> bytes;
  std::iota(bytes.begin(), bytes.end(), 0);
  Tensor table = Tensor::zeros(DType::f32, {std::ssize(channels_), std::ssize(bytes)});
  for (int64_t channel = 0; channel < std::ssize(channels_); ++channel) {
    convert(channel, std::as_bytes(std::span(bytes)).data(),
            table.as<float>().subspan(channel * bytes.size(), bytes.size()));
  }
  return table;
}

Scaler normalizing_scaler(const Field& field, const DataRecipe& recipe) {
  const int64_t channels = field.shape.empty() ? 1 : field.shape[0];
  const auto check = [&](const char* option, const std::vector<double>& list) {
    if (list.size() > 1 && std::ssize(list) != channels) {
      refuse(
          "--{} has {} numbers, but samples of shape {} take one, or one for each of {}; a decimal "
          "needs a point, not a comma",
          option, list.size(), shape_text(field.shape), counted(channels, "channel"));
    }
  };
  check("mean", recipe.mean);
  check("std", recipe.deviation);
  return {field.stored_dtype.value(), field.divisor, recipe.mean, recipe.deviation};
}

std::optional<Tensor> byte_values(const Field& samples, const Scaler& scaler) {
  // A table for each feature of a flat sample would be larger than the floats that it replaces.
  const bool has_planes = samples.shape.size() > 1 && samples.shape[0] == scaler.channels();
  if (samples.stored_dtype != DType::u8 || samples.dtype != DType::f32 || samples.shape.empty() ||
      (scaler.is_per_channel() && !has_planes)) {
    return std::nullopt;
  }
  return scaler.byte_values();
}

Transform::Transform(const Field& field, Scaler scaler, const Geometry& geometry,
                     const DataRequest& request)
    : shape_(field.shape),
      output_shape_(shape_),
      dtype_(field.stored_dtype.value()),
      scaler_(std::move(scaler)),
      zoom_(zoom_of(field, geometry, request)) {
  if (zoom_ == 0) {
    return;
  }
  const Shape& image = geometry.shape();
  const int64_t rows = image.end()[-2] * zoom_;
  const int64_t columns = image.back() * zoom_;
  shape_ = {element_count(field.shape) / (rows * columns), rows, columns};
  height_ = geometry.output_shape().end()[-2] * zoom_;
  width_ = geometry.output_shape().back() * zoom_;
  planes_per_channel_ = scaler_.is_per_channel() ? shape_[0] / scaler_.channels() : 1;
  if (image.size() == 4 && field.shape.size() != 2) {
    const int64_t own = field.shape.size() == 1 ? image[1] : field.shape.end()[-3];
    depth_ = own;
    if (field.shape.size() == 3 && own > 1 && own % image[1] != 0 &&
        request.recipe.augmentation.flips_depth && geometry.augments()) {
      refuse(
          "--augment dflip cannot tell whether the first axis of {}, of shape {}, is its depth; "
          "store it as channels x depth x height x width",
          field.name, shape_text(field.shape));
    }
  }
  if (output_shape_.size() == 1) {
    output_shape_ = {shape_[0] * height_ * width_};
  } else {
    output_shape_.end()[-2] = height_;
    output_shape_.end()[-1] = width_;
  }
}

Box Transform::zoomed(const Box& box) const {
  return {box.top * zoom_, box.left * zoom_, box.height * zoom_, box.width * zoom_};
}

std::optional<Box> Transform::needed_box(const Crop& crop) const {
  if (!follows_crop() || output_shape_.size() == 1) {
    return std::nullopt;
  }
  const Box box = zoomed(crop.box).within(shape_[1], shape_[2]);
  // A crop of padding alone uses no pixel, but a damaged image must still be refused.
  return box.height > 0 && box.width > 0 ? std::optional(box) : std::nullopt;
}

bool Transform::moves_pixels(const Crop& crop) const {
  return follows_crop() && (crop.resizes || crop.flips || crop.box.top != 0 || crop.box.left != 0 ||
                            height_ != shape_[1] || width_ != shape_[2]);
}

// The columns [begin, end) of the box that lie within the image.
std::pair<int64_t, int64_t> Transform::columns_within(const Box& box) const {
  const int64_t begin = std::clamp<int64_t>(-box.left, 0, box.width);
  return {begin, std::clamp(shape_[2] - box.left, begin, box.width)};
}

// Row by row, so that a grain's memory is written once, and never zeroed or read back.
void Transform::append(const std::byte* stored, const Crop& crop,
                       std::vector<std::byte>& out) const {
  const RowWriter write = [&out](std::span<float> row) { append_bytes(std::as_bytes(row), out); };
  const RowWriter flip_and_write = [&](std::span<float> row) {
    if (crop.flips) {
      flip_row(row);
    }
    append_bytes(std::as_bytes(row), out);
  };
  if (!moves_pixels(crop)) {
    convert_whole(stored, write);
  } else if (!crop.resizes) {
    copy_box(stored, zoomed(crop.box), flip_and_write);
  } else if (dtype_ != DType::u8) {
    scale_box(stored, zoomed(crop.box), scaler_, flip_and_write);
  } else {
    std::vector<std::byte> resized;
    append_cropped(stored, crop, resized);
    convert_whole(resized.data(), write);
  }
  reorient(crop, sizeof(float), out);
}

void Transform::append_unscaled(const std::byte* stored, const Crop& crop,
                                std::vector<std::byte>& out) const {
  append_cropped(stored, crop, out);
  reorient(crop, 1, out);
}

// Flips and turns the sample at the end of `out`.
void Transform::reorient(const Crop& crop, int64_t value_bytes, std::vector<std::byte>& out) const {
  if (!follows_crop() || !(crop.flips_vertically || crop.flips_depth || crop.turns > 0)) {
    return;
  }
  const auto first = out.end() - element_count(output_shape_) * value_bytes;
  const std::vector<std::byte> before(first, out.end());
  auto next = first;
  for (int64_t plane = 0; plane < shape_[0]; ++plane) {
    const int64_t source = crop.flips_depth ? plane + depth_ - 1 - 2 * (plane % depth_) : plane;
    for (int64_t pixel = 0; pixel < height_ * width_; ++pixel) {
      int64_t y = pixel / width_;
      int64_t x = pixel % width_;
      for (int turn = 0; turn < crop.turns; ++turn) {
        y = std::exchange(x, width_ - 1 - y);
      }
      y = crop.flips_vertically ? height_ - 1 - y : y;
      next = std::copy_n(&before[((source * height_ + y) * width_ + x) * value_bytes], value_bytes,
                         next);
    }
  }
}

// For u8.
void Transform::append_cropped(const std::byte* stored, const Crop& crop,
                               std::vector<std::byte>& out) const {
  const int64_t size = element_count(output_shape_);
  if (!moves_pixels(crop)) {
    append_bytes({stored, stored + size}, out);
    return;
  }
  out.resize(out.size() + size);  // the padding stays 0
  std::byte* row = out.data() + out.size() - size;
  const Box box = zoomed(crop.box);
  if (crop.resizes) {
    scale_box(stored, box, Scaler(DType::u8, 1), [&](std::span<float> values) {
      if (crop.flips) {
        flip_row(values);
      }
      row = store_row(values, DType::u8, row);
    });
    return;
  }
  const auto [begin, end] = columns_within(box);
  for (int64_t channel = 0; channel < shape_[0]; ++channel) {
    for (int64_t y = box.top; y < box.top + box.height; ++y) {
      if (y >= 0 && y < shape_[1] && begin < end) {
        std::copy_n(pixel(stored, channel, y, box.left + begin), end - begin, row + begin);
      }
      if (crop.flips) {
        std::reverse(row, row + width_);
      }
      row += width_;
    }
  }
}

void Transform::append_integers(std::span<const int32_t> stored, const Crop& crop, int32_t padding,
                                std::vector<std::byte>& out) const {
  if (!follows_crop()) {
    append_bytes(std::as_bytes(stored), out);
    return;
  }
  const Box box = zoomed(crop.box);
  // The pixel that holds an output pixel's centre, as PyTorch's nearest-exact.
  const auto nearest = [](int64_t index, int64_t inputs, int64_t outputs) {
    return (2 * index + 1) * inputs / (2 * outputs);
  };
  std::vector<int64_t> columns(width_);
  for (int64_t x = 0; x < width_; ++x) {
    columns[crop.flips ? width_ - 1 - x : x] = box.left + nearest(x, box.width, width_);
  }
  std::vector<int32_t> row(width_);
  for (int64_t channel = 0; channel < shape_[0]; ++channel) {
    for (int64_t i = 0; i < height_; ++i) {
      const int64_t y = box.top + nearest(i, box.height, height_);
      std::ranges::transform(columns, row.begin(), [&](int64_t x) {
        const bool is_inside = y >= 0 && y < shape_[1] && x >= 0 && x < shape_[2];
        return is_inside ? stored[(channel * shape_[1] + y) * shape_[2] + x] : padding;
      });
      append_bytes(std::as_bytes(std::span(row)), out);
    }
  }
  reorient(crop, sizeof(int32_t), out);
}

const std::byte* Transform::pixel(const std::byte* stored, int64_t channel, int64_t y,
                                  int64_t x) const {
  return stored + ((channel * shape_[1] + y) * shape_[2] + x) * byte_size(dtype_);
}

void Transform::convert_whole(const std::byte* stored, const RowWriter& write) const {
  constexpr int64_t run = 256;
  std::array<float, run> values;
  const int64_t channels = scaler_.channels();
  const int64_t length = element_count(output_shape_) / channels;
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int64_t at = 0; at < length; at += run) {
      const std::span<float> chunk(values.data(), std::min(run, length - at));
      scaler_.convert(channel, stored + (channel * length + at) * byte_size(dtype_), chunk);
      write(chunk);
    }
  }
}

void Transform::copy_box(const std::byte* stored, const Box& box, const RowWriter& write) const {
  const auto [begin, end] = columns_within(box);
  std::vector<float> row(box.width);
  for (int64_t channel = 0; channel < shape_[0]; ++channel) {
    for (int64_t y = box.top; y < box.top + box.height; ++y) {
      const bool meets_image = y >= 0 && y < shape_[1] && begin < end;
      if (!meets_image || end - begin < box.width) {
        std::ranges::fill(row, scaler_.padding_value(channel_of(channel)));
      }
      if (meets_image) {
        scaler_.convert(channel_of(channel), pixel(stored, channel, y, box.left + begin),
                        std::span(row).subspan(begin, end - begin));
      }
      write(row);
    }
  }
}

// Pixels outside the box have no weight, as if it had been cut out first.
void Transform::scale_box(const std::byte* stored, const Box& box, const Scaler& scaler,
                          const RowWriter& write) const {
  const AxisFilter rows(box.height, 0, static_cast<double>(box.height), height_);
  const AxisFilter columns(box.width, 0, static_cast<double>(box.width), width_);
  for (int64_t channel = 0; channel < shape_[0]; ++channel) {
    const auto read_row = [&](int64_t y, int64_t x, std::span<float> row) {
      scaler.convert(channel_of(channel), pixel(stored, channel, box.top + y, box.left + x), row);
    };
    resample(read_row, rows, columns, write);
  }
}

}  // namespace lockstep::data
