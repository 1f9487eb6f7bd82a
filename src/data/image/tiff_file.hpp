#pragma once

#include <tiffio.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep::data {

// libtiff's handle for a file in memory. Only the thread that opened it may use it.
class TiffFile {
 public:
  explicit TiffFile(std::string_view bytes);
  TiffFile(const TiffFile&) = delete;
  TiffFile& operator=(const TiffFile&) = delete;
  ~TiffFile();

  // Null if the file did not open.
  TIFF* get() const { return tiff_; }

  // The first error that libtiff has reported since the last call; empty if none.
  static std::string take_error();

  // A tag of the current page; `Value` must be the type that libtiff has for it.
  template <class Value>
  Value tag(uint32_t number, Value absent = {}) const {
    TIFFGetField(tiff_, number, &absent);
    return absent;
  }

  // The number that GDAL puts where a pixel has no value; 0 if the page names none.
  double no_data_value() const;

 private:
  std::string_view bytes_;
  uint64_t position_ = 0;
  TIFF* tiff_ = nullptr;
};

}  // namespace lockstep::data
