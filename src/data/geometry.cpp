#include "data/geometry.hpp"

#include <algorithm>
#include <cmath>

#include "lockstep/core/elementary.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/data/raw_pixels.hpp"

namespace lockstep::data {
namespace {

// As torchvision's RandomResizedCrop: a uniform share of the area, and a log-uniform aspect ratio
// from 3/4 to 4/3.
Box resized_box(RandomSequence random, double min_area, int64_t rows, int64_t columns) {
  constexpr double widest = 4.0 / 3;
  for (int attempt = 0; attempt < 10; ++attempt) {
    const double area =
        static_cast<double>(rows * columns) * random.uniform(static_cast<float>(min_area), 1);
    const double aspect = elementary::pow(widest, double{random.uniform(-1, 1)});
    const int64_t height = std::llround(std::sqrt(area / aspect));
    const int64_t width = std::llround(std::sqrt(area * aspect));
    if (height > 0 && height <= rows && width > 0 && width <= columns) {
      const int64_t top = random.below(rows - height + 1);
      const int64_t left = random.below(columns - width + 1);
      return {top, left, height, width};
    }
  }
  const int64_t height = std::min(rows, columns * 4 / 3);
  const int64_t width = std::min(columns, rows * 4 / 3);
  return {(rows - height) / 2, (columns - width) / 2, height, width};
}

}  // namespace

Geometry::Geometry(const Shape& samples, const DataRequest& request, bool are_photos)
    : shape_(samples),
      output_shape_(samples),
      augmentation_(request.use == DataUse::training ? request.recipe.augmentation
                                                     : Augmentation()),
      cuts_photos_(are_photos && augmentation_.crop == Augmentation::Crop::resized &&
                   !request.assets.contains(centre_crops_asset)),
      key_(random_key(request.seed, "augment")),
      turning_key_(random_key(request.seed, "augment turns")) {
  const Shape& size = request.recipe.crop_size;
  if ((augments() || !size.empty()) && shape_.size() != 3 && shape_.size() != 4) {
    refuse("--{} needs images, but the samples of {} have the shape {}; see --sample-shape",
           augments() ? "augment" : "crop-size", request.recipe.path, shape_text(shape_));
  }
  if (!size.empty()) {
    if (size[0] > shape_.end()[-2] || size[1] > shape_.back()) {
      refuse("--crop-size {} is larger than the {} images of {}", shape_text(size),
             shape_text(shape_), request.recipe.path);
    }
    std::ranges::copy(size, output_shape_.end() - 2);
  }
  check_shapes(request.recipe.path);
  if (cuts_photos_) {
    shape_ = output_shape_;
  }
}

void Geometry::check_shapes(const std::string& path) const {
  if (augmentation_.crop == Augmentation::Crop::random && augmentation_.padding == 0 &&
      output_shape_ == shape_) {
    refuse(
        "--augment crop would keep the whole {} image; add a smaller --crop-size, or use pad-crop",
        shape_text(shape_));
  }
  if (augmentation_.turns && output_shape_.end()[-2] != output_shape_.back()) {
    refuse("--augment rot90 needs square images, but those of {} are {}; give a square --crop-size",
           path, shape_text(output_shape_));
  }
  if (augmentation_.flips_depth && shape_.size() != 4) {
    refuse(
        "--augment dflip needs volumes of channels x depth x height x width, but the samples of {} "
        "have the shape {}",
        path, shape_text(shape_));
  }
}

Crop Geometry::choose(int64_t step, int64_t position) const {
  RandomSequence turning(turning_key_, step, static_cast<uint32_t>(position));
  Crop crop;
  crop.flips_vertically = augmentation_.flips_vertically && turning.below(2) == 1;
  crop.flips_depth = augmentation_.flips_depth && turning.below(2) == 1;
  crop.turns = augmentation_.turns ? static_cast<int>(turning.below(4)) : 0;

  RandomSequence random(key_, step, static_cast<uint32_t>(position));
  crop.flips = augmentation_.flip && random.below(2) == 1;
  crop.resizes = augmentation_.crop == Augmentation::Crop::resized && !cuts_photos_;
  if (cuts_photos_) {
    crop.cut = std::bind_front(resized_box, random, augmentation_.min_area);
  }
  crop.box = crop.resizes
                 ? resized_box(random, augmentation_.min_area, shape_.end()[-2], shape_.back())
                 : choose_box(random);
  return crop;
}

Box Geometry::choose_box(RandomSequence& random) const {
  const auto start = [&](int axis) {
    const int64_t slack = shape_.end()[axis] - output_shape_.end()[axis];
    const int64_t padding = augmentation_.padding;
    return augmentation_.crop == Augmentation::Crop::random
               ? random.below(slack + 2 * padding + 1) - padding
               : slack / 2;
  };
  const int64_t top = start(-2);
  const int64_t left = start(-1);
  return {top, left, output_shape_.end()[-2], output_shape_.back()};
}

int64_t zoom_between(const Shape& field, const Shape& image) {
  const int64_t height = image.end()[-2];
  const int64_t pixels = height * image.back();
  if (field.size() < 2) {
    const int64_t values = element_count(field);
    const bool is_flat_image = values == element_count(image) ||
                               (image.size() > 2 && values == element_count(image) / image[0]);
    return values > 1 && pixels > 1 && is_flat_image ? 1 : 0;
  }
  const int64_t zoom = field.end()[-2] / height;
  return field.end()[-2] == zoom * height && field.back() == zoom * image.back() ? zoom : 0;
}

}  // namespace lockstep::data
