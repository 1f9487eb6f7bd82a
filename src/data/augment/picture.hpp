#pragma once

#include <cstdint>
#include <span>

#include "lockstep/config/augmentation.hpp"
#include "lockstep/core/random.hpp"

// torchvision's operations on a picture of floats from 0 to 1.

namespace lockstep::data {

// It is grey or RGB, and someone else owns its planes.
struct Picture {
  std::span<float> values;
  int64_t channels;
  int64_t height;
  int64_t width;

  int64_t pixels() const { return height * width; }
  std::span<float> plane(int64_t channel) const {
    return values.subspan(channel * pixels(), pixels());
  }
};

// picture_ops.cpp. A factor of 1 changes nothing.
void adjust_brightness(const Picture& picture, float factor);
void adjust_contrast(const Picture& picture, float factor);
void adjust_saturation(const Picture& picture, float factor);
void adjust_sharpness(const Picture& picture, float factor);
void shift_hue(const Picture& picture, float turns);
void posterize(const Picture& picture, int bits);
void solarize(const Picture& picture, float threshold);
void autocontrast(const Picture& picture);
void equalize(const Picture& picture);

// Where a point of the result comes from. Pixel (0, 0) has its centre at (0.5, 0.5).
struct Affine {
  double x_from_x = 1;
  double x_from_y = 0;
  double x_shift = 0;
  double y_from_x = 0;
  double y_from_y = 1;
  double y_shift = 0;
};

// Takes the nearest pixel, and black outside.
void warp(const Picture& picture, const Affine& source);

// policies.cpp: RandAugment and ColorJitter.
void rand_augment(const Picture& picture, const Augmentation& options, RandomSequence& random);
void jitter_colours(const Picture& picture, const Augmentation& options, RandomSequence& random);

}  // namespace lockstep::data
