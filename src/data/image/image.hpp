#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/core/shape.hpp"

namespace lockstep::data {

// image.cpp: JPEG and PNG. Anything wrong with an image is refused, naming `place`.

bool is_image(std::string_view start);

// {1 or 3, height, width}, from the header alone.
Shape image_shape(std::string_view file, const std::string& place);

// Resizes the image until it covers `shape`, {channels, height, width}, and writes the centre crop.
void decode_image(std::string_view file, const std::string& place, const Shape& shape,
                  std::byte* out);

// resample.cpp: bilinear resizing. When an image shrinks, the triangle filter widens to cover every
// pixel, as in Pillow and in PyTorch with antialias=True.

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
