// From a decoder's Bitmap to a sample: alpha, then channels, orientation and size.

#include "data/image/image.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

#include "data/image/decoder.hpp"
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
  if (pixels != Pixels::raw && header.swaps_axes()) {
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

// An orientation from 2 to 8 names the stored corner that is shown at the top left, and whether
// stored rows are shown as columns.
template <class Sample>
void turn_upright(std::vector<Sample>& samples, Shape& shape, const ImageHeader& header) {
  const int orientation = header.orientation;
  const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool from_bottom =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const int64_t channels = shape[0];
  const int64_t row = channels * shape[2];
  const int64_t corner =
      (from_right ? row - channels : 0) + (from_bottom ? (shape[1] - 1) * row : 0);
  int64_t x_step = from_right ? -channels : channels;
  int64_t y_step = from_bottom ? -row : row;
  if (header.swaps_axes()) {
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

// For the axis of the rows (1) or columns (2), the filter that resizes and centre-crops. At equal
// sizes all weights are 0 or 1, so the pixels stay unchanged.
AxisFilter covering_filter(const Shape& from, const Shape& to, int axis, Pixels pixels) {
  const auto ratio = [&](int i) {
    return static_cast<double>(from[i]) / static_cast<double>(to[i]);
  };
  const double length = std::min(ratio(1), ratio(2)) * static_cast<double>(to[axis]);
  const double start = (static_cast<double>(from[axis]) - length) / 2;
  AxisFilter filter(from[axis], start, length, to[axis]);
  if (pixels == Pixels::labels) {  // one tap, on the nearest pixel
    filter.taps = 1;
    filter.weights.assign(to[axis], 1);
    for (int64_t i = 0; i < to[axis]; ++i) {
      const double centre =
          start + (static_cast<double>(i) + 0.5) * length / static_cast<double>(to[axis]);
      filter.first[i] = std::clamp<int64_t>(static_cast<int64_t>(centre), 0, from[axis] - 1);
    }
  }
  return filter;
}

template <class Sample>
void resize_and_crop(const std::vector<Sample>& samples, const Shape& shape, Pixels pixels,
                     const ImageFormat& format, std::byte* out) {
  const AxisFilter rows = covering_filter(shape, format.shape, 1, pixels);
  const AxisFilter columns = covering_filter(shape, format.shape, 2, pixels);
  // 255 * 257 is 65535, so white stays white among 16-bit images.
  const bool stretches =
      sizeof(Sample) == 1 && format.dtype == DType::u16 && pixels != Pixels::labels;
  const auto write_row = [&](std::span<float> row) {
    for (size_t i = 0; stretches && i < row.size(); ++i) {
      row[i] *= 257;
    }
    out = store_row(row, format.dtype, out);
  };
  const int64_t channels = shape[0];
  const int64_t plane_bytes = format.shape[1] * format.shape[2] * byte_size(format.dtype);
  for (int64_t channel = 0; channel < format.shape[0]; ++channel) {
    const auto read_row = [&](int64_t y, int64_t x, std::span<float> row) {
      const Sample* pixel = &samples[(y * shape[2] + x) * channels + channel];
      for (size_t i = 0; i < row.size(); ++i) {
        row[i] = pixel[i * channels];
      }
    };
    if (channel < channels) {
      resample(read_row, rows, columns, write_row);
    } else {
      out = std::copy_n(out - plane_bytes, plane_bytes, out);  // repeats a grey image's plane
    }
  }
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
                  const ImageFormat& format, std::byte* out) {
  const std::unique_ptr<Decoder> decoder = open_decoder(file, place, pixels);
  const ImageHeader header = decoder->read_header();
  const Shape full = upright_format(header, pixels).shape;
  const int64_t reduction = std::min(full[1] / format.shape[1], full[2] / format.shape[2]);
  Bitmap bitmap = decoder->decode(header, pixels == Pixels::labels ? 1 : reduction);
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
    if (header.orientation != 1 && pixels != Pixels::raw) {
      turn_upright(samples, bitmap.shape, header);
    }
    resize_and_crop(samples, bitmap.shape, pixels, format, out);
  };
  std::visit(finish, bitmap.samples);
}

}  // namespace lockstep::data
