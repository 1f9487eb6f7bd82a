#pragma once

#include <csetjmp>
#include <memory>
#include <variant>

#include "data/image/image.hpp"

namespace lockstep::data {

// An image as its file stores it. The steps in image.cpp then apply the alpha and the orientation.
struct ImageHeader {
  ImageFormat format;  // before turning; the channels include any alpha
  int64_t alpha = -1;  // the channel, if there is one
  bool is_premultiplied = false;
  int orientation = 1;  // as EXIF and TIFF number them
};

struct Bitmap {
  Shape shape;  // {channels, height, width}
  // {height, width, channels}
  std::variant<std::vector<uint8_t>, std::vector<uint16_t>, std::vector<float>> samples;
  int64_t top = 0;  // of a part, within the whole image
  int64_t left = 0;
};

// Reads one file, which must outlive it. Call read_header() once, then reduce() and decode()
// at most once.
class Decoder {
 public:
  Decoder(std::string_view file, const std::string& place, Pixels pixels)
      : file_(file), place_(place), pixels_(pixels) {}
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  virtual ~Decoder() = default;

  virtual ImageHeader read_header() = 0;
  // May shrink what decode() gives, by no more than the factor `max_reduction`. Returns its shape.
  virtual Shape reduce(const ImageHeader& header, int64_t /*max_reduction*/) {
    return header.format.shape;
  }
  // Any part of the reduced image that holds the box `needed`.
  virtual Bitmap decode(const ImageHeader& header, const Box& needed) = 0;

 protected:
  // libjpeg and libpng report errors with longjmp, which must not skip a destructor. `calls` may
  // call the library, and must have no local with a destructor.
  template <class Calls>
  void guarded(const Calls& calls) {
    if (setjmp(recovery_) != 0) {
      refuse_damaged(reason_);
    }
    calls();
  }

  // Leaves guarded(), from a callback of the library.
  [[noreturn]] void give_up(const char* reason);
  [[noreturn]] void refuse_damaged(std::string_view reason) const;

  // `densest` is the most pixels that the format can put in one byte.
  Shape checked_shape(int64_t channels, int64_t height, int64_t width, int64_t densest) const;

  std::string_view file_;
  const std::string& place_;
  Pixels pixels_;

 private:
  std::jmp_buf recovery_ = {};
  char reason_[200] = {};
};

std::unique_ptr<Decoder> jpeg_decoder(std::string_view file, const std::string& place,
                                      Pixels pixels);
std::unique_ptr<Decoder> png_decoder(std::string_view file, const std::string& place,
                                     Pixels pixels);
std::unique_ptr<Decoder> tiff_decoder(std::string_view file, const std::string& place,
                                      Pixels pixels);

// The unsigned number in these bytes, of which there are at most four.
uint32_t unsigned_from(std::string_view bytes, bool big_endian);

// Viewers show an image as it is stored if its EXIF block is damaged, so the result is then 1.
int exif_orientation(std::string_view exif);

inline constexpr std::string_view exif_signature("Exif\0\0", 6);

}  // namespace lockstep::data
