#pragma once

#include <cstdint>

#include "lockstep/config/settings.hpp"

namespace lockstep {

// Random changes to a training sample, in the order in which they apply.
struct Augmentation {
  enum class Crop { centre, random, resized };

  Crop crop = Crop::centre;
  int64_t padding = 0;     // black pixels around the image, for a random crop
  double min_area = 0.08;  // the smallest share of the image that a resized crop covers
  bool flip = false;
  bool flips_vertically = false;
  bool flips_depth = false;
  bool turns = false;  // by a multiple of 90 degrees

  int64_t rand_ops = 0;        // these two are RandAugment's
  int64_t rand_magnitude = 9;  // of 30
  double jitter = 0;           // of brightness, contrast and saturation
  double hue = 0;
  double erasing = 0;  // a probability

  double mixup = 0;  // these two are the alpha of a beta distribution
  double cutmix = 0;

  bool moves() const {
    return crop != Crop::centre || flip || flips_vertically || flips_depth || turns;
  }
  bool recolours() const { return rand_ops > 0 || jitter > 0 || hue > 0; }
  bool mixes() const { return mixup > 0 || cutmix > 0; }
  // Whether it needs the values that the model would get.
  bool changes_values() const { return recolours() || erasing > 0 || mixes(); }
  Augmentation only_moves() const {
    return {crop, padding, min_area, flip, flips_vertically, flips_depth, turns};
  }
  bool any() const { return moves() || changes_values(); }
};

Setting augment_setting(Augmentation& field);

}  // namespace lockstep
