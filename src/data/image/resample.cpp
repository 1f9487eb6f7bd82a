#include "data/image/image.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace lockstep::data {
namespace {

// The common numbers of taps are template arguments, so that the inner loop is unrolled.
template <int64_t known_taps>
void filter_row(const float* row, const AxisFilter& columns, float* out) {
  const int64_t taps = known_taps > 0 ? known_taps : columns.taps;
  const float* weights = columns.weights.data();
  const int64_t left = columns.first.front();
  for (const int64_t first : columns.first) {
    float sum = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      sum += row[first - left + tap] * weights[tap];
    }
    *out++ = sum;
    weights += taps;
  }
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

// The vertical pass is first, because it vectorises. Every sum runs in the order of its taps.
void resample(const RowReader& read_row, const AxisFilter& rows, const AxisFilter& columns,
              const RowWriter& write_row) {
  const int64_t left = columns.first.front();
  const int64_t width = columns.first.back() + columns.taps - left;
  const auto filter = columns.taps == 2   ? filter_row<2>
                      : columns.taps == 3 ? filter_row<3>
                                          : filter_row<0>;
  std::vector<float> recent(rows.taps * width);  // row r lies at r % taps
  std::vector<float> blended(width);
  std::vector<float> result(columns.first.size());
  int64_t unread = 0;
  for (size_t output = 0; output < rows.first.size(); ++output) {
    std::ranges::fill(blended, 0.0F);
    for (int64_t tap = 0; tap < rows.taps; ++tap) {
      const int64_t row = rows.first[output] + tap;
      const std::span<float> pixels(&recent[row % rows.taps * width], width);
      if (row >= unread) {
        read_row(row, left, pixels);
        unread = row + 1;
      }
      const float weight = rows.weights[output * rows.taps + tap];
      for (int64_t x = 0; x < width; ++x) {
        blended[x] += weight * pixels[x];
      }
    }
    filter(blended.data(), columns, result.data());
    write_row(result);
  }
}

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
