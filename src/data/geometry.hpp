#pragma once

#include "data/box.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/data/dataset.hpp"

namespace lockstep::data {

// The part of one sample's image that the model sees. Every per-pixel field gets the same one.
struct Crop {
  Box box;               // in the stored image's pixels; it may reach into the padding
  bool resizes = false;  // the box is scaled to the crop size
  bool flips = false;
};

// --crop-size and --augment, for samples of one shape.
class Geometry {
 public:
  // Refuses options that do not fit the samples.
  Geometry(const Shape& samples, const DataRequest& request);

  bool moves_pixels() const { return augmentation_.any() || output_shape_ != shape_; }
  bool augments() const { return augmentation_.any(); }
  bool pads() const { return augmentation_.padding > 0; }
  const Shape& shape() const { return shape_; }
  const Shape& output_shape() const { return output_shape_; }

  // Depends only on the seed, the step and the sample's position in the global batch. For samples
  // whose pixels move.
  Crop choose(int64_t step, int64_t position) const;

 private:
  Box choose_box(RandomSequence& random) const;
  Box choose_resized_box(RandomSequence& random) const;

  Shape shape_;
  Shape output_shape_;
  Augmentation augmentation_;
  uint64_t key_;
};

}  // namespace lockstep::data
