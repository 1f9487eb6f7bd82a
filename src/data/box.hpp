#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

namespace lockstep::data {

// A rectangle of pixels.
struct Box {
  int64_t top = 0;
  int64_t left = 0;
  int64_t height = 0;
  int64_t width = 0;

  int64_t bottom() const { return top + height; }
  int64_t right() const { return left + width; }

  // The part that lies in an image of this size. It may have no pixels.
  Box within(int64_t rows, int64_t columns) const {
    const int64_t y = std::clamp<int64_t>(top, 0, rows);
    const int64_t x = std::clamp<int64_t>(left, 0, columns);
    return {y, x, std::clamp(bottom(), y, rows) - y, std::clamp(right(), x, columns) - x};
  }
};

// Picks a box within an image of this size.
using BoxChooser = std::function<Box(int64_t rows, int64_t columns)>;

}  // namespace lockstep::data
