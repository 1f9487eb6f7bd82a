#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "data/box.hpp"
#include "lockstep/core/shape.hpp"

namespace lockstep::data {

// An orientation from 1 to 8 names the stored corner that is shown at the top left, and whether
// stored rows are shown as columns.
struct Turn {
  explicit Turn(int orientation)
      : from_right(orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8),
        from_bottom(orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7),
        swaps_axes(orientation >= 5 && orientation <= 8) {}

  bool moves_pixels() const { return from_right || from_bottom || swaps_axes; }

  // Between the stored image, which has this shape, and the upright one.
  Box to_upright(const Box& box, const Shape& stored) const {
    return swapped(mirrored(box, stored));
  }
  Box to_stored(const Box& box, const Shape& stored) const {
    return mirrored(swapped(box), stored);
  }

  Box swapped(const Box& box) const {
    return swaps_axes ? Box{box.left, box.top, box.width, box.height} : box;
  }
  Box mirrored(const Box& box, const Shape& stored) const {
    return {from_bottom ? stored[1] - box.bottom() : box.top,
            from_right ? stored[2] - box.right() : box.left, box.height, box.width};
  }

  bool from_right;
  bool from_bottom;
  bool swaps_axes;
};

template <class Sample>
void turn_upright(std::vector<Sample>& samples, Shape& shape, const Turn& turn) {
  const int64_t channels = shape[0];
  const int64_t row = channels * shape[2];
  const int64_t corner =
      (turn.from_right ? row - channels : 0) + (turn.from_bottom ? (shape[1] - 1) * row : 0);
  int64_t x_step = turn.from_right ? -channels : channels;
  int64_t y_step = turn.from_bottom ? -row : row;
  if (turn.swaps_axes) {
    std::swap(x_step, y_step);
    std::swap(shape[1], shape[2]);
  }
  std::vector<Sample> upright(samples.size());
  Sample* out = upright.data();
  for (int64_t y = 0; y < shape[1]; ++y) {
    for (int64_t x = 0; x < shape[2]; ++x) {
      out = std::copy_n(&samples[corner + y * y_step + x * x_step], channels, out);
    }
  }
  samples = std::move(upright);
}

}  // namespace lockstep::data
