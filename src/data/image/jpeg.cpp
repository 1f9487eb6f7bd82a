// jpeglib.h needs FILE and size_t.
#include <cstdio>
// It must come before jerror.h.
#include <jpeglib.h>
// The codes of its messages.
#include <jerror.h>

#include <algorithm>

#include "data/image/decoder.hpp"
#include "data/image/jpeg_crop.hpp"

namespace lockstep::data {
namespace {

class JpegDecoder final : public Decoder {
 public:
  JpegDecoder(std::string_view file, const std::string& place, Pixels pixels)
      : Decoder(file, place, pixels) {
    jpeg_.err = jpeg_std_error(&errors_);
    jpeg_.client_data = this;
    errors_.error_exit = on_error;
    errors_.emit_message = on_warning;
  }
  ~JpegDecoder() override { jpeg_destroy_decompress(&jpeg_); }

  ImageHeader read_header() override {
    guarded([&] {
      jpeg_create_decompress(&jpeg_);
      jpeg_mem_src(&jpeg_, reinterpret_cast<const unsigned char*>(file_.data()), file_.size());
      jpeg_save_markers(&jpeg_, JPEG_APP0 + 1, 0xFFFF);
      jpeg_read_header(&jpeg_, TRUE);
    });
    if (jpeg_.out_color_space == JCS_UNKNOWN) {
      refuse_damaged("it is not grey, RGB or CMYK");
    }
    const int64_t channels = jpeg_.num_components == 1 ? 1 : 3;
    return {.format = {checked_shape(channels, jpeg_.image_height, jpeg_.image_width, 1024)},
            .orientation = orientation()};
  }

  // Decoding at a half, quarter or eighth of the size skips most of the inverse DCT.
  Shape reduce(const ImageHeader& header, int64_t max_reduction) override {
    while (reduction_ < 8 && 2 * reduction_ <= max_reduction) {
      reduction_ *= 2;
    }
    const Shape& shape = header.format.shape;
    return {shape[0], ceil_div(shape[1], reduction_), ceil_div(shape[2], reduction_)};
  }

  Bitmap decode(const ImageHeader& header, const Box& needed) override {
    const std::optional<CroppedJpeg> crop = crop_jpeg(jpeg_, with_context(needed));
    if (crop) {
      switch_to(crop->file);
    }
    jpeg_.scale_num = 1;
    jpeg_.scale_denom = reduction_;
    // The accurate integer DCT gives the same pixels in plain C and with every SIMD extension.
    jpeg_.dct_method = JDCT_ISLOW;
    guarded([&] { jpeg_start_decompress(&jpeg_); });
    const Shape shape = {header.format.shape[0], jpeg_.output_height, jpeg_.output_width};
    const Box part = crop ? crop->box : Box();
    return {shape, read_rows(shape), part.top / reduction_, part.left / reduction_};
  }

 private:
  // The file's pixels that a box of the reduced image depends on. libjpeg interpolates subsampled
  // colours from their neighbours, but only in an image that is at least 5 pixels wide.
  Box with_context(const Box& box) const {
    return Box{(box.top - 1) * reduction_, (box.left - 4) * reduction_,
               (box.height + 2) * reduction_, (box.width + 8) * reduction_}
        .within(jpeg_.image_height, jpeg_.image_width);
  }

  // libjpeg keeps the tables of the file that it read before.
  void switch_to(const std::string& crop) {
    const J_COLOR_SPACE stored = jpeg_.jpeg_color_space;
    guarded([&] {
      jpeg_abort_decompress(&jpeg_);
      jpeg_mem_src(&jpeg_, reinterpret_cast<const unsigned char*>(crop.data()), crop.size());
      jpeg_read_header(&jpeg_, TRUE);
    });
    jpeg_.jpeg_color_space = stored;
  }

  // The result grows row by row, so that a truncated file touches little memory.
  std::vector<uint8_t> read_rows(const Shape& shape) {
    const bool is_cmyk = jpeg_.out_color_space == JCS_CMYK;
    const int64_t row_bytes = shape[0] * shape[2];
    std::vector<uint8_t> cmyk(is_cmyk ? 4 * shape[2] : 0);
    std::vector<uint8_t> samples;
    samples.reserve(std::min<int64_t>(element_count(shape), 16 << 20));
    for (int64_t y = 0; y < shape[1]; ++y) {
      samples.resize((y + 1) * row_bytes);
      uint8_t* row = is_cmyk ? cmyk.data() : &samples[y * row_bytes];
      guarded([&] { jpeg_read_scanlines(&jpeg_, &row, 1); });
      if (is_cmyk) {
        convert_to_rgb(cmyk, &samples[y * row_bytes]);
      }
    }
    return samples;
  }

  [[noreturn]] static void on_error(j_common_ptr jpeg) {
    char reason[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, reason);
    static_cast<JpegDecoder*>(jpeg->client_data)
        ->give_up(jpeg->err->msg_code == JWRN_JPEG_EOF ? "truncated" : reason);
  }

  // The library would fill the lost part of the image with grey or noise, and only warn.
  static void on_warning(j_common_ptr jpeg, int /*level*/) {
    const int code = jpeg->err->msg_code;
    const bool is_cut = code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER;
    const bool is_garbled = code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC;
    if (is_cut ||
        (is_garbled && static_cast<JpegDecoder*>(jpeg->client_data)->pixels_ != Pixels::raw)) {
      on_error(jpeg);
    }
  }

  // XMP uses the marker APP1 too, and may come first.
  int orientation() const {
    for (auto* marker = jpeg_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view bytes(reinterpret_cast<char*>(marker->data), marker->data_length);
      if (bytes.starts_with(exif_signature)) {
        return exif_orientation(bytes);
      }
    }
    return 1;
  }

  // JPEG stores CMYK inverted, following Photoshop: 255 is no ink.
  static void convert_to_rgb(const std::vector<uint8_t>& cmyk, uint8_t* rgb) {
    for (size_t at = 0; at < cmyk.size(); at += 4) {
      for (int colour = 0; colour < 3; ++colour) {
        *rgb++ = (cmyk[at + colour] * cmyk[at + 3] + 127) / 255;
      }
    }
  }

  jpeg_decompress_struct jpeg_ = {};
  jpeg_error_mgr errors_ = {};
  int64_t reduction_ = 1;
};

}  // namespace

std::unique_ptr<Decoder> jpeg_decoder(std::string_view file, const std::string& place,
                                      Pixels pixels) {
  return std::make_unique<JpegDecoder>(file, place, pixels);
}

}  // namespace lockstep::data
