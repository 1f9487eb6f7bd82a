#include "data/image/image.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "data/avx2_clone.hpp"

namespace lockstep::data {
namespace {

// The rows of the result that are made together. In the horizontal pass each has a vector lane.
constexpr int64_t band_rows = 8;

using FourFloats [[gnu::vector_size(16)]] = float;

int64_t padded(int64_t width) {
  return band_rows * ceil_div(width, band_rows);
}

// From {rows, columns} to {columns, rows}. Both are multiples of 4.
LOCKSTEP_AVX2_CLONE
void transpose_band(const float* from, int64_t rows, int64_t columns, float* to) {
  for (int64_t y = 0; y < rows; y += 4) {
    for (int64_t x = 0; x < columns; x += 4) {
      FourFloats in[4];
      for (int64_t i = 0; i < 4; ++i) {
        std::memcpy(&in[i], from + (y + i) * columns + x, sizeof(FourFloats));
      }
      const auto low = [](FourFloats a, FourFloats b) {
        return FourFloats{a[0], b[0], a[1], b[1]};
      };
      const auto high = [](FourFloats a, FourFloats b) {
        return FourFloats{a[2], b[2], a[3], b[3]};
      };
      const FourFloats even[] = {low(in[0], in[2]), high(in[0], in[2])};
      const FourFloats odd[] = {low(in[1], in[3]), high(in[1], in[3])};
      for (int64_t i = 0; i < 4; ++i) {
        const FourFloats out =
            (i % 2 == 0 ? low(even[i / 2], odd[i / 2]) : high(even[i / 2], odd[i / 2]));
        std::memcpy(to + (x + i) * rows + y, &out, sizeof(out));
      }
    }
  }
}

// Calls body(taps), with a constant for the common numbers, so that the loop over taps is unrolled.
template <class Body>
[[gnu::always_inline]] inline void with_taps(int64_t taps, const Body& body) {
  if (taps == 2) {
    body(std::integral_constant<int64_t, 2>());
  } else if (taps == 3) {
    body(std::integral_constant<int64_t, 3>());
  } else {
    body(taps);
  }
}

// out[i] is the sum of weights[tap] * inputs(tap)[i] in the order of the taps, for `band_rows`
// values of i.
template <class Taps, class Inputs>
[[gnu::always_inline]] inline void blend(Taps taps, const float* weights, const Inputs& inputs,
                                         float* out) {
  using Lanes [[gnu::vector_size(band_rows * sizeof(float))]] = float;
  Lanes sum = {};
  for (int64_t tap = 0; tap < taps; ++tap) {
    Lanes values;
    std::memcpy(&values, inputs(tap), sizeof(values));
    sum += weights[tap] * values;
  }
  std::memcpy(out, &sum, sizeof(sum));
}

// `width` is a multiple of `band_rows`.
LOCKSTEP_AVX2_CLONE
void blend_rows(std::span<const float* const> rows, const float* weights, int64_t width,
                float* out) {
  with_taps(
      std::ssize(rows), [=](auto taps) __attribute__((always_inline)) {
        for (int64_t x = 0; x < width; x += band_rows) {
          blend(
              taps, weights, [=](int64_t tap) { return rows[tap] + x; }, out + x);
        }
      });
}

// From {filter.reach(), band_rows} to {outputs, band_rows}.
LOCKSTEP_AVX2_CLONE
void blend_columns(const float* columns, const AxisFilter& filter, float* out) {
  const std::span<const int64_t> first = filter.first;
  const float* weights = filter.weights.data();
  const int64_t left = first[0];
  with_taps(
      filter.taps, [=](auto taps) __attribute__((always_inline)) {
        for (int64_t x = 0; x < std::ssize(first); ++x) {
          const float* start = columns + (first[x] - left) * band_rows;
          blend(
              taps, weights + x * taps, [=](int64_t tap) { return start + tap * band_rows; },
              out + x * band_rows);
        }
      });
}

}  // namespace

AxisFilter::AxisFilter(int64_t extent, double start, double length, int64_t outputs)
    : first(outputs) {
  const double step = length / static_cast<double>(outputs);
  const double radius = std::max(step, 1.0);
  taps = std::min(extent, static_cast<int64_t>(std::ceil(2 * radius)));
  weights.resize(outputs * taps);
  for (int64_t output = 0; output < outputs; ++output) {
    // In pixel indices, where a pixel's own centre is a whole number.
    const double centre = std::clamp(start + (static_cast<double>(output) + 0.5) * step - 0.5, -0.5,
                                     static_cast<double>(extent) - 0.5);
    first[output] = std::clamp<int64_t>(static_cast<int64_t>(std::floor(centre - radius)) + 1, 0,
                                        extent - taps);
    const auto weight = [&](int64_t tap) {
      return std::max(0.0, radius - std::abs(static_cast<double>(first[output] + tap) - centre));
    };
    double total = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      total += weight(tap);
    }
    for (int64_t tap = 0; tap < taps; ++tap) {
      weights[output * taps + tap] = static_cast<float>(weight(tap) / total);
    }
  }
}

void AxisFilter::keep(int64_t begin, int64_t count) {
  first.erase(first.begin(), first.begin() + begin);
  first.resize(count);
  weights.erase(weights.begin(), weights.begin() + begin * taps);
  weights.resize(count * taps);
}

// The vertical pass is first. The horizontal one runs on a transposed band of its results, so both
// vectorise across outputs, and every sum runs in the order of its taps at any vector width.
void resample(const RowReader& read_row, const AxisFilter& rows, const AxisFilter& columns,
              const RowWriter& write_row) {
  const int64_t height = std::ssize(rows.first);
  const int64_t width = std::ssize(columns.first);
  const int64_t in_stride = padded(columns.reach());
  const int64_t out_stride = padded(width);
  std::vector<float> recent(rows.taps * in_stride);  // row r lies at r % taps
  std::vector<const float*> under_taps(rows.taps);
  std::vector<float> band(band_rows * std::max(in_stride, out_stride));
  std::vector<float> transposed(band.size());
  int64_t unread = 0;
  for (int64_t top = 0; top < height; top += band_rows) {
    const int64_t count = std::min(band_rows, height - top);
    for (int64_t y = top; y < top + count; ++y) {
      for (int64_t tap = 0; tap < rows.taps; ++tap) {
        const int64_t row = rows.first[y] + tap;
        float* pixels = &recent[row % rows.taps * in_stride];
        if (row >= unread) {
          read_row(row, columns.first[0], std::span(pixels, columns.reach()));
          unread = row + 1;
        }
        under_taps[tap] = pixels;
      }
      blend_rows(under_taps, &rows.weights[y * rows.taps], in_stride, &band[(y - top) * in_stride]);
    }
    transpose_band(band.data(), band_rows, in_stride, transposed.data());
    blend_columns(transposed.data(), columns, band.data());
    transpose_band(band.data(), out_stride, band_rows, transposed.data());
    for (int64_t y = 0; y < count; ++y) {
      write_row(std::span(&transposed[y * out_stride], width));
    }
  }
}

LOCKSTEP_AVX2_CLONE
std::byte* store_row(std::span<const float> row, DType dtype, std::byte* out) {
  if (dtype == DType::f32) {
    return std::ranges::copy(std::as_bytes(row), out).out;
  }
  const auto rounded = [](float value) { return static_cast<int>(2 * value + 1) / 2; };
  if (dtype == DType::u8) {
    return std::transform(row.begin(), row.end(), out,
                          [&](float value) { return static_cast<std::byte>(rounded(value)); });
  }
  for (const float value : row) {
    const auto level = static_cast<uint16_t>(std::min(rounded(value), 65535));
    std::memcpy(out, &level, sizeof(level));
    out += sizeof(level);
  }
  return out;
}

}  // namespace lockstep::data
