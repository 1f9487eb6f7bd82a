// From a decoder's Bitmap to a sample: alpha, then channels, orientation and size.

#include "data/image/image.hpp"

#include <algorithm>
#include <cstring>
#include <limits>
#include <optional>

#include "data/avx2_clone.hpp"
#include "data/image/decoder.hpp"
#include "data/image/turn.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::data {
namespace {

std::unique_ptr<Decoder> open_decoder(std::string_view file, const std::string& place,
                                      Pixels pixels) {
  if (!is_image(file)) {
    refuse("{} is {}; convert or remove it", place,
           file.empty() ? "empty" : "not JPEG, PNG or TIFF");
  }
  const auto open = is_jpeg(file) ? jpeg_decoder : is_png(file) ? png_decoder : tiff_decoder;
  return open(file, place, pixels);
}

ImageFormat upright_format(const ImageHeader& header, Pixels pixels) {
  ImageFormat format = header.format;
  format.shape[0] -= header.alpha >= 0 ? 1 : 0;
  if (pixels != Pixels::raw && Turn(header.orientation).swaps_axes) {
    std::swap(format.shape[1], format.shape[2]);
  }
  if (pixels == Pixels::raw && format.dtype == DType::u16) {
    format.dtype = DType::u8;
  }
  return format;
}

// The background is mid-grey, on which both black and white drawings can be seen.
template <class Sample>
Sample blended(uint32_t colour, uint32_t alpha, bool is_premultiplied) {
  constexpr uint32_t white = std::numeric_limits<Sample>::max();
  constexpr uint32_t grey = 128 * (white / 255);
  const uint32_t covered = is_premultiplied ? std::min(colour, alpha) * white : colour * alpha;
  return (covered + grey * (white - alpha) + white / 2) / white;
}

template <class Sample>
void remove_alpha(std::vector<Sample>& samples, Shape& shape, const ImageHeader& header,
                  Pixels pixels, const std::string& place) {
  size_t kept = 0;
  for (size_t at = 0; at < samples.size(); at += shape[0]) {
    const Sample alpha = samples[at + header.alpha];
    const bool blends = alpha != std::numeric_limits<Sample>::max() && pixels != Pixels::raw;
    if (blends && pixels == Pixels::labels) {
      refuse("{} has transparent pixels, which have no value as targets; save it without alpha",
             place);
    }
    for (int64_t channel = 0; channel < shape[0]; ++channel) {
      if (channel != header.alpha) {
        const Sample colour = samples[at + channel];
        samples[kept++] = blends ? blended<Sample>(colour, alpha, header.is_premultiplied) : colour;
      }
    }
  }
  samples.resize(kept);
  --shape[0];
}

void round_to_bytes(Bitmap& bitmap) {
  if (const auto* levels = std::get_if<std::vector<uint16_t>>(&bitmap.samples)) {
    std::vector<uint8_t> bytes(levels->size());
    std::ranges::transform(*levels, bytes.begin(), [](int level) { return (level + 128) / 257; });
    bitmap.samples = std::move(bytes);
  }
}

// With the weights of ITU-R 601.
template <class Sample>
void make_grey(std::vector<Sample>& samples, Shape& shape) {
  constexpr int rounding = std::is_integral_v<Sample> ? 500 : 0;
  for (size_t i = 0; i < samples.size() / 3; ++i) {
    samples[i] =
        (299 * samples[3 * i] + 587 * samples[3 * i + 1] + 114 * samples[3 * i + 2] + rounding) /
        1000;
  }
  samples.resize(samples.size() / 3);
  shape[0] = 1;
}

template <class Sample>
void check_is_grey(const std::vector<Sample>& rgb, const std::string& place) {
  for (size_t at = 0; at < rgb.size(); at += 3) {
    if (rgb[at] != rgb[at + 1] || rgb[at] != rgb[at + 2]) {
      refuse(
          "{} is in colour, but a mask needs one number for each pixel; save it as a grey or "
          "palette PNG",
          place);
    }
  }
}

// The part of an axis that becomes the result. It need not end on pixels.
struct Stretch {
  double start;
  double length;
};

// For the axis of the rows (1) or columns (2): the centre that covers `to`. At equal sizes all of
// its filter's weights are 0 or 1, so the pixels stay unchanged.
Stretch covering_stretch(const Shape& from, const Shape& to, int axis) {
  const auto ratio = [&](int i) {
    return static_cast<double>(from[i]) / static_cast<double>(to[i]);
  };
  const double length = std::min(ratio(1), ratio(2)) * static_cast<double>(to[axis]);
  return {(static_cast<double>(from[axis]) - length) / 2, length};
}

AxisFilter filter_for(int64_t extent, Stretch part, int64_t outputs, Pixels pixels) {
  AxisFilter filter(extent, part.start, part.length, outputs);
  if (pixels == Pixels::labels) {  // one tap, on the nearest pixel
    filter.taps = 1;
    filter.weights.assign(outputs, 1);
    for (int64_t i = 0; i < outputs; ++i) {
      const double centre =
          part.start + (static_cast<double>(i) + 0.5) * part.length / static_cast<double>(outputs);
      filter.first[i] = std::clamp<int64_t>(static_cast<int64_t>(centre), 0, extent - 1);
    }
  }
  return filter;
}

// A constant stride lets the common cases vectorise.
template <class Sample>
LOCKSTEP_AVX2_CLONE void read_channel(const Sample* pixels, int64_t channels,
                                      std::span<float> out) {
  const auto read = [&](auto stride) {
    for (size_t i = 0; i < out.size(); ++i) {
      out[i] = pixels[i * stride];
    }
  };
  if (channels == 1) {
    read(std::integral_constant<size_t, 1>());
  } else if (channels == 3) {
    read(std::integral_constant<size_t, 3>());
  } else {
    read(channels);
  }
}

// How a box of the sample is made from the upright image.
struct Resize {
  Resize(AxisFilter all_rows, AxisFilter all_columns, const Box& wanted)
      : box(wanted), rows(std::move(all_rows)), columns(std::move(all_columns)) {
    rows.keep(box.top, box.height);
    columns.keep(box.left, box.width);
  }

  Box needed() const { return {rows.first[0], columns.first[0], rows.reach(), columns.reach()}; }

  Box box;
  AxisFilter rows;
  AxisFilter columns;
};

// `samples` are the box `part` of the upright image.
template <class Sample>
void resize_and_crop(const std::vector<Sample>& samples, int64_t channels, const Box& part,
                     const Resize& resize, Pixels pixels, const ImageFormat& format,
                     std::byte* out) {
  // 255 * 257 is 65535, so white stays white among 16-bit images.
  const bool stretches =
      sizeof(Sample) == 1 && format.dtype == DType::u16 && pixels != Pixels::labels;
  const int64_t value_bytes = byte_size(format.dtype);
  const int64_t row_bytes = format.shape[2] * value_bytes;
  const int64_t plane_bytes = format.shape[1] * row_bytes;
  const int64_t repeats = channels == 1 ? format.shape[0] : 1;  // of a grey image's plane
  for (int64_t channel = 0; channel < std::min(channels, format.shape[0]); ++channel) {
    const auto read_row = [&](int64_t y, int64_t x, std::span<float> row) {
      const int64_t pixel = (y - part.top) * part.width + x - part.left;
      read_channel(&samples[pixel * channels + channel], channels, row);
    };
    int64_t at = channel * plane_bytes + resize.box.top * row_bytes + resize.box.left * value_bytes;
    const auto write_row = [&](std::span<float> row) {
      for (size_t i = 0; stretches && i < row.size(); ++i) {
        row[i] *= 257;
      }
      for (int64_t repeat = 0; repeat < repeats; ++repeat) {
        store_row(row, format.dtype, out + at + repeat * plane_bytes);
      }
      at += row_bytes;
    };
    resample(read_row, resize.rows, resize.columns, write_row);
  }
}

// Without a `cut`, the centre that covers the format is resized.
void decode_part(std::string_view file, const std::string& place, Pixels pixels,
                 const ImageFormat& format, const std::optional<Box>& cut, const Box& box,
                 std::byte* out) {
  const std::unique_ptr<Decoder> decoder = open_decoder(file, place, pixels);
  const ImageHeader header = decoder->read_header();
  const Shape full = upright_format(header, pixels).shape;
  const Box used = cut.value_or(Box{0, 0, full[1], full[2]});
  const int64_t reduction = std::min(used.height / format.shape[1], used.width / format.shape[2]);
  const Shape stored = decoder->reduce(header, pixels == Pixels::labels ? 1 : reduction);
  const Turn turn(pixels == Pixels::raw ? 1 : header.orientation);
  const Box whole = turn.swapped({0, 0, stored[1], stored[2]});
  const Shape reduced = {stored[0], whole.height, whole.width};
  const auto filter = [&](int axis, int64_t start, int64_t length) {
    const double scale = static_cast<double>(reduced[axis]) / static_cast<double>(full[axis]);
    const Stretch part =
        cut ? Stretch{static_cast<double>(start) * scale, static_cast<double>(length) * scale}
            : covering_stretch(reduced, format.shape, axis);
    return filter_for(reduced[axis], part, format.shape[axis], pixels);
  };
  const Resize resize(filter(1, used.top, used.height), filter(2, used.left, used.width), box);
  // Every pixel of a mask is checked.
  const Box needed = pixels == Pixels::labels ? whole : resize.needed();
  Bitmap bitmap = decoder->decode(header, turn.to_stored(needed, stored));
  const Box part =
      turn.to_upright({bitmap.top, bitmap.left, bitmap.shape[1], bitmap.shape[2]}, stored);
  if (pixels == Pixels::raw) {
    round_to_bytes(bitmap);
  }
  const auto finish = [&]<class Sample>(std::vector<Sample>& samples) {
    if constexpr (std::is_integral_v<Sample>) {
      if (header.alpha >= 0) {
        remove_alpha(samples, bitmap.shape, header, pixels, place);
      }
    }
    if (bitmap.shape[0] == 3 && format.shape[0] == 1) {
      if (pixels == Pixels::labels) {
        check_is_grey(samples, place);
      }
      make_grey(samples, bitmap.shape);
    }
    if (turn.moves_pixels()) {
      turn_upright(samples, bitmap.shape, turn);
    }
    resize_and_crop(samples, bitmap.shape[0], part, resize, pixels, format, out);
  };
  std::visit(finish, bitmap.samples);
}

}  // namespace

bool is_jpeg(std::string_view start) {
  return start.starts_with("\xFF\xD8\xFF");
}

bool is_png(std::string_view start) {
  return start.starts_with("\x89PNG");
}

// The byte order, then 42, or 43 for BigTIFF.
bool is_tiff(std::string_view start) {
  if (start.size() < 4 || (!start.starts_with("II") && !start.starts_with("MM"))) {
    return false;
  }
  const uint32_t version = unsigned_from(start.substr(2, 2), start[0] == 'M');
  return version == 42 || version == 43;
}

bool is_image(std::string_view start) {
  return is_jpeg(start) || is_png(start) || is_tiff(start);
}

ImageFormat image_format(std::string_view file, const std::string& place, Pixels pixels) {
  return upright_format(open_decoder(file, place, pixels)->read_header(), pixels);
}

void decode_image(std::string_view file, const std::string& place, Pixels pixels,
                  const ImageFormat& format, const Box& box, std::byte* out) {
  decode_part(file, place, pixels, format, std::nullopt, box, out);
}

void decode_cut(std::string_view file, const std::string& place, Pixels pixels,
                const ImageFormat& format, const Box& cut, std::byte* out) {
  decode_part(file, place, pixels, format, cut, {0, 0, format.shape[1], format.shape[2]}, out);
}

}  // namespace lockstep::data
