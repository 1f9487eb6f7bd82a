#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/box.hpp"
#include "lockstep/core/dtype.hpp"
#include "lockstep/core/shape.hpp"

namespace lockstep::data {

// image.cpp: JPEG, PNG and TIFF. Anything wrong with an image is refused, naming `place`.

enum class Pixels {
  shown,   // upright, and blended with a grey background where they are transparent
  labels,  // of a mask: upright, with palette indices as they are, and never interpolated
  raw,     // for runs of checkpoint formats 1 and 2: not turned, without alpha, and in 8 bits
};

struct ImageFormat {
  Shape shape;              // {channels, height, width}, without alpha
  DType dtype = DType::u8;  // u8 or u16, where the highest value is white; or f32 for plain numbers
};

bool is_jpeg(std::string_view start);
bool is_png(std::string_view start);
bool is_tiff(std::string_view start);
bool is_image(std::string_view start);

// From the header alone.
ImageFormat image_format(std::string_view file, const std::string& place, Pixels pixels);

// Resizes the image until it covers `format`, and writes the centre crop. Grey and colour convert
// to each other, and a dtype widens. Any other channels or dtype must be the image's own.
// Only the pixels in `box` are written; neither their values nor a refusal depend on the box.
void decode_image(std::string_view file, const std::string& place, Pixels pixels,
                  const ImageFormat& format, const Box& box, std::byte* out);

// Resizes a box of the upright image to `format`, with the same conversions.
void decode_cut(std::string_view file, const std::string& place, Pixels pixels,
                const ImageFormat& format, const Box& cut, std::byte* out);

// resample.cpp: bilinear resizing. When an image shrinks, the triangle filter widens to cover every
// pixel, as in Pillow and in PyTorch with antialias=True.

// How the pixels along one axis make up each pixel of the result.
struct AxisFilter {
  // Resizes the range [start, start + length) of an axis of `extent` pixels to `outputs` pixels.
  AxisFilter(int64_t extent, double start, double length, int64_t outputs);

  // Drops all outputs but these.
  void keep(int64_t begin, int64_t count);
  // The number of pixels from the first tap to the last.
  int64_t reach() const { return first.back() + taps - first.front(); }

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

// Writes a row of the result as f32, or rounded half up to u8 or u16. Returns its end.
std::byte* store_row(std::span<const float> row, DType dtype, std::byte* out);

}  // namespace lockstep::data
