#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "data/augment/picture.hpp"

namespace lockstep::data {
namespace {

float blend(float value, float other, float factor) {
  return std::clamp(factor * value + (1 - factor) * other, 0.0F, 1.0F);
}

std::vector<float> grey_of(const Picture& picture) {
  std::vector<float> grey(picture.plane(0).begin(), picture.plane(0).end());
  for (size_t i = 0; picture.channels == 3 && i < grey.size(); ++i) {
    grey[i] = 0.2989F * grey[i] + 0.587F * picture.plane(1)[i] + 0.114F * picture.plane(2)[i];
  }
  return grey;
}

int level_of(float value) {
  return static_cast<int>(std::nearbyint(value * 255));
}

}  // namespace

void adjust_brightness(const Picture& picture, float factor) {
  for (float& value : picture.values) {
    value = blend(value, 0, factor);
  }
}

void adjust_contrast(const Picture& picture, float factor) {
  const std::vector<float> grey = grey_of(picture);
  const double sum = std::accumulate(grey.begin(), grey.end(), 0.0);
  const auto mean = static_cast<float>(sum / static_cast<double>(grey.size()));
  for (float& value : picture.values) {
    value = blend(value, mean, factor);
  }
}

void adjust_saturation(const Picture& picture, float factor) {
  const std::vector<float> grey = grey_of(picture);
  for (int64_t channel = 0; picture.channels == 3 && channel < 3; ++channel) {
    const std::span<float> plane = picture.plane(channel);
    for (size_t i = 0; i < grey.size(); ++i) {
      plane[i] = blend(plane[i], grey[i], factor);
    }
  }
}

// Blends with a blur of 3x3, whose centre weighs 5. The border stays.
void adjust_sharpness(const Picture& picture, float factor) {
  const int64_t width = picture.width;
  for (int64_t channel = 0; channel < picture.channels; ++channel) {
    const std::span<float> plane = picture.plane(channel);
    const std::vector<float> old(plane.begin(), plane.end());
    const auto three = [&](int64_t at) { return old[at - 1] + old[at] + old[at + 1]; };
    for (int64_t y = 1; y + 1 < picture.height; ++y) {
      for (int64_t at = y * width + 1; at < (y + 1) * width - 1; ++at) {
        const float sum = three(at - width) + three(at) + three(at + width) + 4 * old[at];
        plane[at] = blend(old[at], sum / 13, factor);
      }
    }
  }
}

void shift_hue(const Picture& picture, float turns) {
  for (int64_t i = 0; picture.channels == 3 && i < picture.pixels(); ++i) {
    const float red = picture.plane(0)[i];
    const float green = picture.plane(1)[i];
    const float blue = picture.plane(2)[i];
    const float top = std::max({red, green, blue});
    const float chroma = top - std::min({red, green, blue});
    if (chroma == 0) {
      continue;
    }
    // In sixths of a turn.
    const float hue = top == red     ? (green - blue) / chroma
                      : top == green ? 2 + (blue - red) / chroma
                                     : 4 + (red - green) / chroma;
    for (int64_t channel = 0; channel < 3; ++channel) {
      const float angle = hue + 6 * turns + static_cast<float>(5 - 2 * channel);
      const float k = angle - 6 * std::floor(angle / 6);
      picture.plane(channel)[i] = top - chroma * std::clamp(std::min(k, 4 - k), 0.0F, 1.0F);
    }
  }
}

void posterize(const Picture& picture, int bits) {
  for (float& value : picture.values) {
    value = static_cast<float>(level_of(value) >> (8 - bits) << (8 - bits)) / 255;
  }
}

void solarize(const Picture& picture, float threshold) {
  for (float& value : picture.values) {
    value = value >= threshold ? 1 - value : value;
  }
}

void autocontrast(const Picture& picture) {
  for (int64_t channel = 0; channel < picture.channels; ++channel) {
    const auto [low, high] = std::ranges::minmax(picture.plane(channel));
    for (float& value : picture.plane(channel)) {
      value = high > low ? (value - low) / (high - low) : value;
    }
  }
}

// In 256 levels, as Pillow does it.
void equalize(const Picture& picture) {
  for (int64_t channel = 0; channel < picture.channels; ++channel) {
    const std::span<float> plane = picture.plane(channel);
    std::array<int64_t, 256> counts = {};
    for (const float value : plane) {
      ++counts[level_of(value)];
    }
    const int64_t step = (picture.pixels() - counts[level_of(std::ranges::max(plane))]) / 255;
    if (step == 0) {
      continue;
    }
    std::array<int64_t, 256> below = {};
    std::exclusive_scan(counts.begin(), counts.end(), below.begin(), step / 2);
    for (float& value : plane) {
      value = static_cast<float>(std::min<int64_t>(below[level_of(value)] / step, 255)) / 255;
    }
  }
}

void warp(const Picture& picture, const Affine& source) {
  const std::vector<float> old(picture.values.begin(), picture.values.end());
  for (int64_t at = 0; at < picture.pixels(); ++at) {
    const int64_t row = at / picture.width;
    const double y = static_cast<double>(row) + 0.5;
    const double x = static_cast<double>(at - row * picture.width) + 0.5;
    const auto from_x = static_cast<int64_t>(
        std::floor(source.x_from_x * x + source.x_from_y * y + source.x_shift));
    const auto from_y = static_cast<int64_t>(
        std::floor(source.y_from_x * x + source.y_from_y * y + source.y_shift));
    const bool is_inside =
        from_x >= 0 && from_x < picture.width && from_y >= 0 && from_y < picture.height;
    for (int64_t plane = 0; plane < std::ssize(old); plane += picture.pixels()) {
      picture.values[plane + at] = is_inside ? old[plane + from_y * picture.width + from_x] : 0;
    }
  }
}

}  // namespace lockstep::data
