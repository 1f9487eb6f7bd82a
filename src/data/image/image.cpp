#include "data/image/image.hpp"

// jpeglib.h needs FILE and size_t.
#include <cstdio>
// It must come before jerror.h.
#include <jpeglib.h>
// The codes of its messages.
#include <jerror.h>
#include <png.h>

#include <algorithm>
#include <csetjmp>
#include <cstring>

#include "data/array.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::data {
namespace {

struct Bitmap {
  Shape shape;                  // {1 or 3, height, width}
  std::vector<uint8_t> pixels;  // {height, width, channels}
};

// libjpeg and libpng report errors with longjmp, which must not skip a destructor.
class Decoder {
 public:
  explicit Decoder(const std::string& place) : place_(place) {}
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

 protected:
  // `calls` may call the library, and must have no local with a destructor.
  template <class Calls>
  void guarded(const Calls& calls) {
    if (setjmp(recovery_) != 0) {
      refuse("{} is a damaged image ({}); replace or remove it", place_, reason_);
    }
    calls();
  }

  [[noreturn]] void give_up(const char* reason) {
    std::snprintf(reason_, sizeof(reason_), "%s", reason);
    std::longjmp(recovery_, 1);
  }

  // `densest` is the most pixels that the format can put in one byte.
  Shape checked_shape(bool is_grey, int64_t height, int64_t width, int64_t file_bytes,
                      int64_t densest) const {
    if (height * width > max_image_pixels) {
      refuse("{} is an image of {}x{}, beyond the limit of 2^28 pixels", place_, height, width);
    }
    if (height * width > densest * file_bytes) {
      refuse("{} is truncated: {} bytes cannot hold an image of {}x{}", place_, file_bytes, height,
             width);
    }
    return {is_grey ? 1 : 3, height, width};
  }

 private:
  const std::string& place_;
  std::jmp_buf recovery_ = {};
  char reason_[JMSG_LENGTH_MAX] = {};
};

class JpegDecoder : Decoder {
 public:
  JpegDecoder(std::string_view file, const std::string& place) : Decoder(place), file_(file) {
    jpeg_.err = jpeg_std_error(&errors_);
    jpeg_.client_data = this;
    errors_.error_exit = on_error;
    // The library would fill the rest of a truncated image with grey, and only warn.
    errors_.emit_message = [](j_common_ptr jpeg, int) {
      if (jpeg->err->msg_code == JWRN_JPEG_EOF || jpeg->err->msg_code == JWRN_HIT_MARKER) {
        on_error(jpeg);
      }
    };
  }
  ~JpegDecoder() { jpeg_destroy_decompress(&jpeg_); }

  Shape read_header() {
    guarded([&] {
      jpeg_create_decompress(&jpeg_);
      jpeg_mem_src(&jpeg_, reinterpret_cast<const unsigned char*>(file_.data()), file_.size());
      jpeg_read_header(&jpeg_, TRUE);
    });
    return checked_shape(jpeg_.num_components == 1, jpeg_.image_height, jpeg_.image_width,
                         std::ssize(file_), 1024);
  }

  Bitmap decode(const Shape& wanted) {
    const Shape full = read_header();
    // Decoding at a half, quarter or eighth of the size skips most of the work.
    for (unsigned next = 2; next <= 8 && full[1] >= next * wanted[1] && full[2] >= next * wanted[2];
         next *= 2) {
      jpeg_.scale_num = 1;
      jpeg_.scale_denom = next;
    }
    guarded([&] { jpeg_start_decompress(&jpeg_); });
    Bitmap bitmap = {{full[0], jpeg_.output_height, jpeg_.output_width}};
    std::vector<uint8_t> row(bitmap.shape[2] * jpeg_.output_components);
    bitmap.pixels.reserve(std::min<int64_t>(element_count(bitmap.shape), 16 << 20));
    for (int64_t y = 0; y < bitmap.shape[1]; ++y) {
      uint8_t* start = row.data();
      guarded([&] { jpeg_read_scanlines(&jpeg_, &start, 1); });
      append_row(row, bitmap);
    }
    return bitmap;
  }

 private:
  [[noreturn]] static void on_error(j_common_ptr jpeg) {
    char reason[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, reason);
    static_cast<JpegDecoder*>(jpeg->client_data)
        ->give_up(jpeg->err->msg_code == JWRN_JPEG_EOF ? "truncated" : reason);
  }

  // Converts CMYK to RGB. JPEG stores CMYK inverted, following Photoshop: 255 is no ink.
  void append_row(const std::vector<uint8_t>& row, Bitmap& bitmap) const {
    const int components = jpeg_.output_components;
    if (components == bitmap.shape[0]) {
      bitmap.pixels.insert(bitmap.pixels.end(), row.begin(), row.end());
      return;
    }
    for (size_t at = 0; at < row.size(); at += components) {
      for (int colour = 0; colour < 3; ++colour) {
        bitmap.pixels.push_back((row[at + colour % components] * row[at + components - 1] + 127) /
                                255);
      }
    }
  }

  std::string_view file_;
  jpeg_decompress_struct jpeg_ = {};
  jpeg_error_mgr errors_ = {};
};

class PngDecoder : Decoder {
 public:
  PngDecoder(std::string_view file, const std::string& place) : Decoder(place), unread_(file) {}
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  Shape read_header() {
    const int64_t file_bytes = std::ssize(unread_);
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
    return checked_shape((png_get_color_type(png_, info_) & PNG_COLOR_MASK_COLOR) == 0,
                         png_get_image_height(png_, info_), png_get_image_width(png_, info_),
                         file_bytes, 1032 * 8 / png_get_bit_depth(png_, info_));
  }

  Bitmap decode() {
    Bitmap bitmap = {read_header()};
    int passes = 1;
    guarded([&] {
      png_set_expand(png_);
      png_set_scale_16(png_);
      png_set_strip_alpha(png_);
      passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
    });
    const size_t row_bytes = bitmap.shape[0] * bitmap.shape[2];
    for (int64_t row = 0; row < passes * bitmap.shape[1]; ++row) {
      const size_t at = row % bitmap.shape[1] * row_bytes;
      bitmap.pixels.resize(std::max(bitmap.pixels.size(), at + row_bytes));
      guarded([&] { png_read_row(png_, &bitmap.pixels[at], nullptr); });
    }
    return bitmap;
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

  std::string_view unread_;
  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
};

bool is_png(std::string_view start) {
  return start.starts_with("\x89PNG");
}

void check_is_image(std::string_view file, const std::string& place) {
  if (!is_image(file)) {
    refuse("{} is {}; convert or remove it", place,
           file.empty() ? "empty" : "neither JPEG nor PNG");
  }
}

// With the weights of ITU-R 601.
void make_grey(Bitmap& bitmap) {
  std::vector<uint8_t>& pixels = bitmap.pixels;
  for (size_t i = 0; i < pixels.size() / 3; ++i) {
    pixels[i] =
        (299 * pixels[3 * i] + 587 * pixels[3 * i + 1] + 114 * pixels[3 * i + 2] + 500) / 1000;
  }
  pixels.resize(pixels.size() / 3);
  bitmap.shape[0] = 1;
}

// Resizes and centre-crops. At equal sizes all weights are 0 or 1, so the pixels stay unchanged.
void resize_and_crop(const Bitmap& bitmap, const Shape& shape, std::byte* out) {
  const auto ratio = [&](int axis) {
    return static_cast<double>(bitmap.shape[axis]) / static_cast<double>(shape[axis]);
  };
  const auto filter = [&](int axis) {
    const double length = std::min(ratio(1), ratio(2)) * static_cast<double>(shape[axis]);
    const double start = (static_cast<double>(bitmap.shape[axis]) - length) / 2;
    return AxisFilter(bitmap.shape[axis], start, length, shape[axis]);
  };
  const AxisFilter rows = filter(1);
  const AxisFilter columns = filter(2);
  const int64_t channels = bitmap.shape[0];
  const auto write_row = [&](std::span<float> row) {
    out = std::transform(row.begin(), row.end(), out, [](float value) {
      return static_cast<std::byte>(static_cast<int>(2 * value + 1) / 2);  // rounds half up
    });
  };
  const int64_t plane_bytes = shape[1] * shape[2];
  for (int64_t channel = 0; channel < shape[0]; ++channel) {
    const auto read_row = [&](int64_t y, int64_t x, std::span<float> row) {
      const uint8_t* pixel = &bitmap.pixels[(y * bitmap.shape[2] + x) * channels + channel];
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

bool is_image(std::string_view start) {
  return is_png(start) || start.starts_with("\xFF\xD8\xFF");
}

Shape image_shape(std::string_view file, const std::string& place) {
  check_is_image(file, place);
  return is_png(file) ? PngDecoder(file, place).read_header()
                      : JpegDecoder(file, place).read_header();
}

void decode_image(std::string_view file, const std::string& place, const Shape& shape,
                  std::byte* out) {
  check_is_image(file, place);
  Bitmap bitmap =
      is_png(file) ? PngDecoder(file, place).decode() : JpegDecoder(file, place).decode(shape);
  if (bitmap.shape[0] > shape[0]) {
    make_grey(bitmap);
  }
  resize_and_crop(bitmap, shape, out);
}

}  // namespace lockstep::data
