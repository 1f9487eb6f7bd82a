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
  bool flips_vertically = false;
  bool flips_depth = false;
  int turns = 0;   // anticlockwise, by 90 degrees each
  BoxChooser cut;  // if set, the reader cuts this box from a photo, at the crop size
};

// --crop-size and the parts of --augment that move pixels, for samples of one shape. A volume is
// cropped and turned in its last two axes.
class Geometry {
 public:
  // Refuses options that do not fit the samples. `are_photos` if their reader can cut a box from
  // each at its own size.
  Geometry(const Shape& samples, const DataRequest& request, bool are_photos = false);

  bool moves_pixels() const { return augments() || output_shape_ != shape_; }
  bool augments() const { return augmentation_.moves(); }
  bool pads() const { return augmentation_.padding > 0; }
  bool cuts_photos() const { return cuts_photos_; }
  // As they are read, and as the model gets them.
  const Shape& shape() const { return shape_; }
  const Shape& output_shape() const { return output_shape_; }

  // Depends only on the seed, the step and the sample's position in the global batch. For samples
  // whose pixels move.
  Crop choose(int64_t step, int64_t position) const;

 private:
  void check_shapes(const std::string& path) const;
  Box choose_box(RandomSequence& random) const;

  Shape shape_;
  Shape output_shape_;
  Augmentation augmentation_;
  bool cuts_photos_;
  uint64_t key_;
  uint64_t turning_key_;
};

// How many of a field's pixels lie along one of an image's, as 2 for the target of a
// super-resolution; 0 for a field that does not have a value for each pixel.
int64_t zoom_between(const Shape& field, const Shape& image);

}  // namespace lockstep::data
