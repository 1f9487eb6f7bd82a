#pragma once

#include <cstdint>

// Limits on input files, each above any real use. docs/data.md lists them.

namespace lockstep::data {

inline constexpr int64_t max_axes = 8;
inline constexpr int64_t max_samples = int64_t{1} << 40;
inline constexpr int64_t max_sample_values = 1 << 30;
inline constexpr int64_t max_classes = 1 << 24;
inline constexpr int64_t max_header_bytes = 1 << 20;
inline constexpr int64_t max_line_bytes = 64 << 20;
inline constexpr int64_t max_columns = 1 << 22;
inline constexpr int64_t max_class_name_bytes = 1024;
inline constexpr int64_t max_image_pixels = 1 << 28;
inline constexpr int64_t max_image_file_bytes = 1 << 30;

}  // namespace lockstep::data
