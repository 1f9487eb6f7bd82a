#include "data/geometry.hpp"

#include <algorithm>
#include <cmath>

#include "lockstep/core/elementary.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::data {

Geometry::Geometry(const Shape& samples, const DataRequest& request)
    : shape_(samples),
      output_shape_(samples),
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
  if (augmentation_.crop == Augmentation::Crop::random && augmentation_.padding == 0 &&
      output_shape_ == shape_) {
    refuse(
        "--augment crop would keep the whole {} image; add a smaller --crop-size, or use pad-crop",
        shape_text(shape_));
  }
}

Crop Geometry::choose(int64_t step, int64_t position) const {
  RandomSequence random(key_, step, static_cast<uint32_t>(position));
  const bool flips = augmentation_.flip && random.below(2) == 1;
  const bool resizes = augmentation_.crop == Augmentation::Crop::resized;
  return {resizes ? choose_resized_box(random) : choose_box(random), resizes, flips};
}

Box Geometry::choose_box(RandomSequence& random) const {
  const auto start = [&](int axis) {
    const int64_t slack = shape_[axis] - output_shape_[axis];
    const int64_t padding = augmentation_.padding;
    return augmentation_.crop == Augmentation::Crop::random
               ? random.below(slack + 2 * padding + 1) - padding
               : slack / 2;
  };
  const int64_t top = start(1);
  const int64_t left = start(2);
  return {top, left, output_shape_[1], output_shape_[2]};
}

// As torchvision's RandomResizedCrop: a uniform share of the area, and a log-uniform aspect ratio
// from 3/4 to 4/3.
Box Geometry::choose_resized_box(RandomSequence& random) const {
  constexpr double widest = 4.0 / 3;
  const auto min_area = static_cast<float>(augmentation_.min_area);
  for (int attempt = 0; attempt < 10; ++attempt) {
    const double area = static_cast<double>(shape_[1] * shape_[2]) * random.uniform(min_area, 1);
    const double aspect = elementary::pow(widest, double{random.uniform(-1, 1)});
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

}  // namespace lockstep::data
