#include <png.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "data/image/decoder.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::data {
namespace {

// The content of the first chunk of this type; empty if there is none. libpng would reach a chunk
// after the pixels, where ImageMagick puts eXIf, only by decoding them.
std::string_view png_chunk(std::string_view file, std::string_view type) {
  // After the signature, each chunk is its length, type, content and checksum.
  for (size_t at = 8; at + 12 <= file.size() && file.substr(at + 4, 4) != "IEND";) {
    const size_t length = unsigned_from(file.substr(at, 4), true);
    if (file.substr(at + 4, 4) == type) {
      return file.substr(at + 8, length);
    }
    at += length + 12;
  }
  return {};
}

class PngDecoder final : public Decoder {
 public:
  using Decoder::Decoder;
  ~PngDecoder() override { png_destroy_read_struct(&png_, &info_, nullptr); }

  ImageHeader read_header() override {
    guarded([&] {
      png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, on_error,
                                    [](png_structp, const char*) {});
      info_ = png_create_info_struct(png_);
      if (info_ == nullptr) {
        give_up("out of memory");
      }
      // Text and colour profiles go unused, and their stated lengths would be allocated.
      png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
      png_set_read_fn(png_, this, on_read);
      png_read_info(png_, info_);
    });
    const uint32_t frames = unsigned_from(png_chunk(file_, "acTL").substr(0, 4), true);
    if (frames > 1 && pixels_ != Pixels::raw) {
      refuse("{} is an animation of {} frames; save each frame as a file", place_, frames);
    }
    const int type = png_get_color_type(png_, info_);
    const int bits = png_get_bit_depth(png_, info_);
    const bool expands = pixels_ != Pixels::labels;
    const int64_t colours = type == PNG_COLOR_TYPE_PALETTE       ? (expands ? 3 : 1)
                            : (type & PNG_COLOR_MASK_COLOR) != 0 ? 3
                                                                 : 1;
    const bool has_alpha = (type & PNG_COLOR_MASK_ALPHA) != 0 ||
                           (expands && png_get_valid(png_, info_, PNG_INFO_tRNS) != 0);
    const Shape shape =
        checked_shape(colours + (has_alpha ? 1 : 0), png_get_image_height(png_, info_),
                      png_get_image_width(png_, info_), 1032 * 8 / bits);
    return {.format = {shape, bits == 16 ? DType::u16 : DType::u8},
            .alpha = has_alpha ? colours : -1,
            .orientation = exif_orientation(png_chunk(file_, "eXIf"))};
  }

  Bitmap decode(const ImageHeader& header, const Box& /*needed*/) override {
    int passes = 1;
    guarded([&] {
      if (pixels_ == Pixels::labels) {
        png_set_packing(png_);
      } else {
        png_set_expand(png_);
      }
      if (std::endian::native == std::endian::little) {
        png_set_swap(png_);
      }
      passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
    });
    const auto& [shape, dtype] = header.format;
    return dtype == DType::u16 ? read_rows<uint16_t>(shape, passes)
                               : read_rows<uint8_t>(shape, passes);
  }

 private:
  [[noreturn]] static void on_error(png_structp png, const char* reason) {
    static_cast<PngDecoder*>(png_get_error_ptr(png))->give_up(reason);
  }

  static void on_read(png_structp png, png_bytep out, size_t count) {
    std::string_view& unread = static_cast<PngDecoder*>(png_get_io_ptr(png))->unread_;
    if (count > unread.size()) {
      on_error(png, "truncated");
    }
    std::memcpy(out, unread.data(), count);
    unread.remove_prefix(count);
  }

  template <class Sample>
  Bitmap read_rows(const Shape& shape, int passes) {
    const size_t row_samples = shape[0] * shape[2];
    if (png_get_rowbytes(png_, info_) != row_samples * sizeof(Sample)) {
      refuse_damaged("its rows do not fit its header");
    }
    std::vector<Sample> samples;
    for (int64_t row = 0; row < passes * shape[1]; ++row) {
      const size_t at = row % shape[1] * row_samples;
      samples.resize(std::max(samples.size(), at + row_samples));
      guarded([&] { png_read_row(png_, reinterpret_cast<png_bytep>(&samples[at]), nullptr); });
    }
    return {shape, std::move(samples)};
  }

  std::string_view unread_ = file_;
  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
};

}  // namespace

std::unique_ptr<Decoder> png_decoder(std::string_view file, const std::string& place,
                                     Pixels pixels) {
  return std::make_unique<PngDecoder>(file, place, pixels);
}

}  // namespace lockstep::data
