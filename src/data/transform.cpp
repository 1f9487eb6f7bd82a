#include "data/transform.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/decode.hpp"

namespace lockstep::data {
namespace {

using Crop = Augmentation::Crop;

Scaler scaler_for(const SourceInfo& source, const DataRequest& request) {
  const DataRecipe& recipe = request.recipe;
  const auto check = [&](const char* option, const std::vector<double>& list) {
    if (list.size() > 1 && std::ssize(list) != source.shape[0]) {
      refuse(
          "--{} has {} numbers, but samples of shape {} take one, or one for each of {}; a decimal "
          "needs a point, not a comma",
          option, list.size(), shape_text(source.shape), counted(source.shape[0], "channel"));
    }
  };
  check("mean", recipe.mean);
  check("std", recipe.deviation);
  return Scaler(source.dtype, recipe.mean, recipe.deviation, request.input_dtype == DType::f32);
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

}  // namespace

Scaler::Scaler(DType dtype, const std::vector<double>& mean, const std::vector<double>& deviation,
               bool scales_bytes)
    : dtype_(dtype),
      divides_by_255_(scales_bytes && dtype == DType::u8),
      channels_(std::max({mean.size(), deviation.size(), size_t{1}})) {
  const auto entry = [](const std::vector<double>& list, size_t channel, double absent) {
    return static_cast<float>(list.empty() ? absent : list[list.size() == 1 ? 0 : channel]);
  };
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
  if (divides_by_255_) {
    std::transform(stored, stored + out.size(), out.begin(),
                   [scale](std::byte byte) { return scale.normalized(over_255(byte)); });
    return;
  }
  decode(dtype_, stored, out);
  if (scale.mean != 0 || scale.deviation != 1) {
    std::ranges::transform(out, out.begin(),
                           [scale](float value) { return scale.normalized(value); });
  }
}

Transform::Transform(const SourceInfo& source, const DataRequest& request)
    : shape_(source.shape),
      output_shape_(shape_),
      item_bytes_(byte_size(source.dtype)),
      scaler_(scaler_for(source, request)),
      augmentation_(request.use == DataUse::training ? request.recipe.augmentation
                                                     : Augmentation()),
      key_(random_key(request.seed, "augment")) {
  const Shape& size = request.recipe.crop_size;
  const bool augments = augmentation_.any();
  if ((augments || !size.empty()) && shape_.size() != 3) {
    refuse("--{} needs images, but the samples of {} have the shape {}; see --sample-shape",
           augments ? "augment" : "crop-size", request.recipe.path, shape_text(shape_));
  }
  if (!size.empty()) {
    if (size[0] > shape_[1] || size[1] > shape_[2]) {
      refuse("--crop-size {} is larger than the {} images of {}", shape_text(size),
             shape_text(shape_), request.recipe.path);
    }
    output_shape_ = batched(shape_[0], size);
  }
  if (augmentation_.crop == Crop::random && augmentation_.padding == 0 && output_shape_ == shape_) {
    refuse(
        "--augment crop would keep the whole {} image; add a smaller --crop-size, or use pad-crop",
        shape_text(shape_));
  }
}

// Row by row, so that a grain's memory is written once, and never zeroed or read back.
void Transform::append(const std::byte* stored, int64_t step, int64_t position,
                       std::vector<std::byte>& out) const {
  RandomSequence random(key_, step, static_cast<uint32_t>(position));
  const bool flips = augmentation_.flip && random.below(2) == 1;
  const RowWriter write = [&out, flips](std::span<float> row) {
    if (flips) {
      std::ranges::reverse(row);
    }
    append_bytes(std::as_bytes(row), out);
  };
  if (augmentation_.crop == Crop::resized) {
    scale_box(stored, choose_resized_box(random), write);
  } else if (augmentation_.crop == Crop::random || flips || output_shape_ != shape_) {
    copy_box(stored, choose_box(random), write);
  } else {
    convert_whole(stored, write);
  }
}

Transform::Box Transform::choose_box(RandomSequence& random) const {
  const auto start = [&](int axis) {
    const int64_t slack = shape_[axis] - output_shape_[axis];
    const int64_t padding = augmentation_.padding;
    return augmentation_.crop == Crop::random ? random.below(slack + 2 * padding + 1) - padding
                                              : slack / 2;
  };
  const int64_t top = start(1);
  const int64_t left = start(2);
  return {top, left, output_shape_[1], output_shape_[2]};
}

// As torchvision's RandomResizedCrop: a uniform share of the area, and a log-uniform aspect ratio
// from 3/4 to 4/3.
Transform::Box Transform::choose_resized_box(RandomSequence& random) const {
  constexpr double widest = 4.0 / 3;
  const auto min_area = static_cast<float>(augmentation_.min_area);
  for (int attempt = 0; attempt < 10; ++attempt) {
    const double area = static_cast<double>(shape_[1] * shape_[2]) * random.uniform(min_area, 1);
    const double aspect = std::pow(widest, random.uniform(-1, 1));
    const int64_t height = std::llround(std::sqrt(area / aspect));
    const int64_t width = std::llround(std::sqrt(area * aspect));
    if (height > 0 && height <= shape_[1] && width > 0 && width <= shape_[2]) {
      const int64_t top = random.below(shape_[1] - height + 1);
      const int64_t left = random.below(shape_[2] - width + 1);
      return {top, left, height, width};
    }
  }
  const int64_t height = std::min(shape_[1], shape_[2] * 4 / 3);
  const int64_t width = std::min(shape_[2], shape_[1] * 4 / 3);
  return {(shape_[1] - height) / 2, (shape_[2] - width) / 2, height, width};
}

const std::byte* Transform::pixel(const std::byte* stored, int64_t channel, int64_t y,
                                  int64_t x) const {
  return stored + ((channel * shape_[1] + y) * shape_[2] + x) * item_bytes_;
}

void Transform::convert_whole(const std::byte* stored, const RowWriter& write) const {
  constexpr int64_t run = 256;
  std::array<float, run> values;
  const int64_t channels = scaler_.is_per_channel() ? shape_[0] : 1;
  const int64_t length = element_count(shape_) / channels;
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int64_t at = 0; at < length; at += run) {
      const std::span<float> chunk(values.data(), std::min(run, length - at));
      scaler_.convert(channel, stored + (channel * length + at) * item_bytes_, chunk);
      write(chunk);
    }
  }
}

void Transform::copy_box(const std::byte* stored, const Box& box, const RowWriter& write) const {
  // The columns [begin, end) of the box lie within the image.
  const int64_t begin = std::clamp<int64_t>(-box.left, 0, box.width);
  const int64_t end = std::clamp(shape_[2] - box.left, begin, box.width);
  std::vector<float> row(box.width);
  for (int64_t channel = 0; channel < shape_[0]; ++channel) {
    for (int64_t y = box.top; y < box.top + box.height; ++y) {
      const bool meets_image = y >= 0 && y < shape_[1] && begin < end;
      if (!meets_image || end - begin < box.width) {
        std::ranges::fill(row, scaler_.padding_value(channel));
      }
      if (meets_image) {
        scaler_.convert(channel, pixel(stored, channel, y, box.left + begin),
                        std::span(row).subspan(begin, end - begin));
      }
      write(row);
    }
  }
}

// Pixels outside the box have no weight, as if it had been cut out first.
void Transform::scale_box(const std::byte* stored, const Box& box, const RowWriter& write) const {
  const AxisFilter rows(box.height, 0, static_cast<double>(box.height), output_shape_[1]);
  const AxisFilter columns(box.width, 0, static_cast<double>(box.width), output_shape_[2]);
  for (int64_t channel = 0; channel < shape_[0]; ++channel) {
    const auto read_row = [&](int64_t y, int64_t x, std::span<float> row) {
      scaler_.convert(channel, pixel(stored, channel, box.top + y, box.left + x), row);
    };
    resample(read_row, rows, columns, write);
  }
}

}  // namespace lockstep::data
