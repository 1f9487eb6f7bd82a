#include "data/image/tiff_file.hpp"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

namespace lockstep::data {
namespace {

// Before version 4.5, libtiff has one handler for all files.
thread_local std::string first_tiff_error;

void on_tiff_error(const char* /*module*/, const char* format, va_list arguments) {
  if (first_tiff_error.empty()) {
    char text[200];
    std::vsnprintf(text, sizeof(text), format, arguments);
    first_tiff_error = text;
  }
}

// These codecs make up the pixels that they cannot decode, and only warn.
void on_tiff_warning(const char* module, const char* format, va_list arguments) {
  const std::string_view codec = module == nullptr ? "" : module;
  if (codec == "JPEGLib" || codec.starts_with("Fax")) {
    on_tiff_error(module, format, arguments);
  }
}

}  // namespace

TiffFile::TiffFile(std::string_view bytes) : bytes_(bytes) {
  static std::once_flag has_handlers;
  std::call_once(has_handlers, [] {
    TIFFSetErrorHandler(on_tiff_error);
    TIFFSetWarningHandler(on_tiff_warning);
  });
  const auto read = [](thandle_t handle, void* out, tmsize_t count) {
    TiffFile& file = *static_cast<TiffFile*>(handle);
    const size_t copied = file.bytes_.copy(static_cast<char*>(out), count,
                                           std::min<size_t>(file.position_, file.bytes_.size()));
    file.position_ += copied;
    return static_cast<tmsize_t>(copied);
  };
  const auto write = [](thandle_t, void*, tmsize_t) -> tmsize_t { return -1; };
  const auto seek = [](thandle_t handle, toff_t offset, int origin) -> toff_t {
    TiffFile& file = *static_cast<TiffFile*>(handle);
    const toff_t base = origin == SEEK_CUR   ? file.position_
                        : origin == SEEK_END ? file.bytes_.size()
                                             : 0;
    return file.position_ = base + offset;
  };
  const auto close = [](thandle_t) { return 0; };
  const auto size = [](thandle_t handle) -> toff_t {
    return static_cast<TiffFile*>(handle)->bytes_.size();
  };
  // With a mapping, libtiff checks each stated length against the file before it allocates.
  const auto map = [](thandle_t handle, void** start, toff_t* length) {
    const std::string_view whole = static_cast<TiffFile*>(handle)->bytes_;
    *start = const_cast<char*>(whole.data());
    *length = whole.size();
    return 1;
  };
  const auto unmap = [](thandle_t, void*, toff_t) {};
  first_tiff_error.clear();
  tiff_ = TIFFClientOpen("TIFF", "r", this, read, write, seek, close, size, map, unmap);
}

TiffFile::~TiffFile() {
  if (tiff_ != nullptr) {
    TIFFClose(tiff_);
  }
}

std::string TiffFile::take_error() {
  return std::exchange(first_tiff_error, "");
}

double TiffFile::no_data_value() const {
  const TIFFField* field = TIFFFindField(tiff_, TIFFTAG_GDAL_NODATA, TIFF_ASCII);
  uint32_t length = 0;
  const char* text = nullptr;
  // A tag that this version of libtiff does not know comes with its length.
  if (field != nullptr && TIFFFieldPassCount(field) != 0) {
    TIFFGetField(tiff_, TIFFTAG_GDAL_NODATA, &length, &text);
  } else if (field != nullptr) {
    TIFFGetField(tiff_, TIFFTAG_GDAL_NODATA, &text);
  }
  return text == nullptr ? 0 : std::strtod(text, nullptr);
}

}  // namespace lockstep::data
