#include "data/image/decoder.hpp"

#include <cstdio>

#include "data/array.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::data {

void Decoder::give_up(const char* reason) {
  std::snprintf(reason_, sizeof(reason_), "%s", reason);
  std::longjmp(recovery_, 1);
}

void Decoder::refuse_damaged(std::string_view reason) const {
  refuse("{} is a damaged image ({}); replace or remove it", place_, reason);
}

Shape Decoder::checked_shape(int64_t channels, int64_t height, int64_t width,
                             int64_t densest) const {
  if (channels == 0 || height == 0 || width == 0) {
    refuse_damaged("it has no pixels");
  }
  if (height > max_image_pixels / width) {
    refuse("{} is an image of {}x{}, beyond the limit of 2^28 pixels", place_, height, width);
  }
  if (channels * height * width > max_sample_values) {
    refuse("{} has {} bands of {}x{}, beyond the limit of 2^30 values", place_, channels, height,
           width);
  }
  if (height * width > densest * std::ssize(file_)) {
    refuse("{} is truncated: {} bytes cannot hold an image of {}x{}", place_, file_.size(), height,
           width);
  }
  return {channels, height, width};
}

uint32_t unsigned_from(std::string_view bytes, bool big_endian) {
  uint32_t number = 0;
  for (size_t i = 0; i < bytes.size(); ++i) {
    number = number << 8 | static_cast<uint8_t>(bytes[big_endian ? i : bytes.size() - 1 - i]);
  }
  return number;
}

// EXIF has TIFF's layout: the byte order, 42, and the offset of a counted list of 12-byte entries.
// An entry is a tag, a type, a count and a value.
int exif_orientation(std::string_view exif) {
  constexpr uint32_t orientation_tag = 0x0112;
  constexpr uint32_t long_type = 4;
  if (exif.starts_with(exif_signature)) {
    exif.remove_prefix(exif_signature.size());
  }
  const auto number = [&](size_t at, size_t bytes) -> uint32_t {
    return at + bytes > exif.size() ? 0 : unsigned_from(exif.substr(at, bytes), exif[0] == 'M');
  };
  const size_t list = number(4, 4);
  for (size_t i = 0; is_tiff(exif) && i < number(list, 2); ++i) {
    const size_t entry = list + 2 + 12 * i;
    if (number(entry, 2) == orientation_tag) {
      const uint32_t value = number(entry + 8, number(entry + 2, 2) == long_type ? 4 : 2);
      return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
    }
  }
  return 1;
}

}  // namespace lockstep::data
