#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

// Bilinear resizing. When an image shrinks, the triangle filter widens to cover every pixel, as in
// Pillow and in PyTorch with antialias=True.

namespace lockstep::data {

// How the pixels along one axis make up each pixel of the result.
struct AxisFilter {
  // Resizes the range [start, start + length) of an axis of `extent` pixels to `outputs` pixels.
  AxisFilter(int64_t extent, double start, double length, int64_t outputs);

  int64_t taps;
  std::vector<int64_t> first;  // {outputs}: the pixel under the first tap
  std::vector<float> weights;  // {outputs, taps}
};

// Fills `out` with the pixels of one row of a plane, from `column` on.
using RowReader = std::function<void(int64_t row, int64_t column, std::span<float> out)>;

// Takes the next row of the result, and may change it.
using RowWriter = std::function<void(std::span<float> row)>;

// Scales one plane. Each of its rows is read at most once.
void resample(const RowReader& read_row, const AxisFilter& rows, const AxisFilter& columns,
              const RowWriter& write_row);

}  // namespace lockstep::data
