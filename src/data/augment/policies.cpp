#include <array>
#include <cmath>
#include <numbers>

#include "data/augment/picture.hpp"
#include "lockstep/core/elementary.hpp"

namespace lockstep::data {
namespace {

enum class RandOp {
  identity,
  shear_x,
  shear_y,
  translate_x,
  translate_y,
  rotate,
  brightness,
  colour,
  contrast,
  sharpness,
  posterize,
  solarize,
  autocontrast,
  equalize,
  count
};

Affine rotation(const Picture& picture, double degrees) {
  const double cosine = elementary::cos(degrees * std::numbers::pi / 180);
  const double sine = elementary::sin(degrees * std::numbers::pi / 180);
  const double x = static_cast<double>(picture.width) / 2;
  const double y = static_cast<double>(picture.height) / 2;
  return {cosine, -sine, x - cosine * x + sine * y, sine, cosine, y - sine * x - cosine * y};
}

// `strength` is from -1 to 1. Its sign matters only where an op has two directions.
void apply_op(const Picture& picture, RandOp op, double strength) {
  const auto factor = static_cast<float>(1 + 0.9 * strength);
  const auto shift = [&](int64_t extent) {
    return std::trunc(150.0 / 331 * static_cast<double>(extent) * strength);
  };
  switch (op) {
    case RandOp::shear_x:
      return warp(picture, {.x_from_y = 0.3 * strength});
    case RandOp::shear_y:
      return warp(picture, {.y_from_x = 0.3 * strength});
    case RandOp::translate_x:
      return warp(picture, {.x_shift = shift(picture.width)});
    case RandOp::translate_y:
      return warp(picture, {.y_shift = shift(picture.height)});
    case RandOp::rotate:
      return warp(picture, rotation(picture, 30 * strength));
    case RandOp::brightness:
      return adjust_brightness(picture, factor);
    case RandOp::colour:
      return adjust_saturation(picture, factor);
    case RandOp::contrast:
      return adjust_contrast(picture, factor);
    case RandOp::sharpness:
      return adjust_sharpness(picture, factor);
    case RandOp::posterize:
      return posterize(picture, 8 - static_cast<int>(std::nearbyint(4 * std::abs(strength))));
    case RandOp::solarize:
      return solarize(picture, static_cast<float>(1 - std::abs(strength)));
    case RandOp::autocontrast:
      return autocontrast(picture);
    case RandOp::equalize:
      return equalize(picture);
    default:
      return;
  }
}

}  // namespace

void rand_augment(const Picture& picture, const Augmentation& options, RandomSequence& random) {
  for (int64_t i = 0; i < options.rand_ops; ++i) {
    const auto op = static_cast<RandOp>(random.below(static_cast<int64_t>(RandOp::count)));
    const double sign = random.below(2) == 1 ? -1 : 1;
    apply_op(picture, op, sign * static_cast<double>(options.rand_magnitude) / 30);
  }
}

// The four changes come in a random order.
void jitter_colours(const Picture& picture, const Augmentation& options, RandomSequence& random) {
  std::array changes = {adjust_brightness, adjust_contrast, adjust_saturation, shift_hue};
  for (int64_t last = std::ssize(changes) - 1; last > 0; --last) {
    std::swap(changes[last], changes[random.below(last + 1)]);
  }
  for (const auto change : changes) {
    const bool is_hue = change == shift_hue;
    if (const auto reach = static_cast<float>(is_hue ? options.hue : options.jitter); reach > 0) {
      change(picture, (is_hue ? 0.0F : 1.0F) + random.uniform(-reach, reach));
    }
  }
}

}  // namespace lockstep::data
