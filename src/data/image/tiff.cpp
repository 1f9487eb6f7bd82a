#include <algorithm>
#include <cstring>
#include <limits>

#include "data/array.hpp"
#include "data/image/decoder.hpp"
#include "data/image/tiff_file.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/decode.hpp"

namespace lockstep::data {
namespace {

// Reads numbers of up to 16 bits that are packed without gaps, the highest bit first.
template <class Sample>
void unpack_bits(const std::byte* packed, int bits, std::span<Sample> out) {
  uint32_t pending = 0;
  int pending_bits = 0;
  for (Sample& sample : out) {
    for (; pending_bits < bits; pending_bits += 8) {
      pending = pending << 8 | static_cast<uint32_t>(*packed++);
    }
    pending_bits -= bits;
    sample = static_cast<Sample>(pending >> pending_bits & ((1U << bits) - 1));
  }
}

class TiffDecoder final : public Decoder {
 public:
  using Decoder::Decoder;

  ImageHeader read_header() override {
    check(tiff_.get() != nullptr);
    select_page();
    bits_ = tiff_.tag<uint16_t>(TIFFTAG_BITSPERSAMPLE, 1);
    bands_ = tiff_.tag<uint16_t>(TIFFTAG_SAMPLESPERPIXEL, 1);
    colour_space_ = tiff_.tag<uint16_t>(TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_MINISBLACK);
    stored_dtype_ = stored_dtype();
    const bool is_compressed =
        tiff_.tag<uint16_t>(TIFFTAG_COMPRESSION, COMPRESSION_NONE) != COMPRESSION_NONE;
    ImageHeader header = {.orientation = tiff_.tag<uint16_t>(TIFFTAG_ORIENTATION, 1)};
    header.format.shape =
        checked_shape(bands_, tiff_.tag<uint32_t>(TIFFTAG_IMAGELENGTH),
                      tiff_.tag<uint32_t>(TIFFTAG_IMAGEWIDTH), is_compressed ? 1 << 16 : 8);
    header.format.dtype = has_full_scale() ? stored_dtype_ : DType::f32;
    check_colour_space();
    check_block_size(header.format.shape);
    if (needs_conversion()) {
      header.format.shape[0] = 3;
    } else if (has_full_scale()) {
      find_alpha(header);
    }
    if (expands_palette()) {
      header.format = {{3, header.format.shape[1], header.format.shape[2]}, DType::u8};
    }
    return header;
  }

  Bitmap decode(const ImageHeader& header, const Box& /*needed*/) override {
    const Shape& shape = header.format.shape;
    if (needs_conversion()) {
      return {shape, read_as_rgb(shape, header.orientation)};
    }
    if (expands_palette()) {
      return {shape, palette_colours(read_blocks<uint16_t>(shape))};
    }
    if (header.format.dtype == DType::f32) {
      std::vector<float> numbers = read_blocks<float>(shape);
      check_has_no_gaps(numbers);
      return {shape, std::move(numbers)};
    }
    return header.format.dtype == DType::u8 ? read_levels<uint8_t>(shape)
                                            : read_levels<uint16_t>(shape);
  }

 private:
  void check(bool succeeded) const {
    const std::string error = TiffFile::take_error();
    if (!succeeded) {
      refuse_damaged(error.empty() ? "truncated" : error);
    }
  }

  // Thumbnails, overviews and transparency masks are no pages of their own.
  void select_page() const {
    std::vector<uint64_t> pages;
    for (bool is_last = false; !is_last && pages.size() < 2;) {
      if ((tiff_.tag<uint32_t>(TIFFTAG_SUBFILETYPE) & (FILETYPE_REDUCEDIMAGE | FILETYPE_MASK)) ==
          0) {
        pages.push_back(TIFFCurrentDirOffset(tiff_.get()));
      }
      is_last = TIFFLastDirectory(tiff_.get()) != 0;
      check(is_last || TIFFReadDirectory(tiff_.get()) != 0);
    }
    // Beyond its first page, a stack from ImageJ may be described only in this text.
    const std::string_view description = tiff_.tag<const char*>(TIFFTAG_IMAGEDESCRIPTION, "");
    const bool is_stack = description.starts_with("ImageJ=") &&
                          description.find("\nimages=") != std::string_view::npos &&
                          description.find("\nimages=1\n") == std::string_view::npos;
    if (pages.size() > 1 || is_stack || tiff_.tag<uint32_t>(TIFFTAG_IMAGEDEPTH) > 1) {
      refuse(
          "{} has several pages, which could be samples, channels or depth; save each sample as a "
          "TIFF of one page, with its channels as bands, or save the set as HDF5 or .npz",
          place_);
    }
    if (pages.empty()) {
      refuse("{} has only a preview, as a camera's raw file does; convert or remove it", place_);
    }
    if (pages[0] != TIFFCurrentDirOffset(tiff_.get())) {
      check(TIFFSetSubDirectory(tiff_.get(), pages[0]) != 0);
    }
  }

  DType stored_dtype() const {
    const int kind = tiff_.tag<uint16_t>(TIFFTAG_SAMPLEFORMAT, SAMPLEFORMAT_UINT);
    const bool is_unsigned = kind == SAMPLEFORMAT_UINT || kind == SAMPLEFORMAT_VOID;
    if (is_unsigned && bits_ >= 1 && bits_ <= 16) {
      return bits_ <= 8 ? DType::u8 : DType::u16;
    }
    if ((!is_unsigned && kind != SAMPLEFORMAT_INT && kind != SAMPLEFORMAT_IEEEFP) ||
        (bits_ != 8 && bits_ != 16 && bits_ != 32 && bits_ != 64)) {
      refuse("{} has {}-bit numbers of a kind that cannot be read; save it as float32", place_,
             bits_);
    }
    return numpy_dtype(is_unsigned ? 'u' : kind == SAMPLEFORMAT_INT ? 'i' : 'f', bits_ / 8, place_);
  }

  bool has_full_scale() const { return stored_dtype_ == DType::u8 || stored_dtype_ == DType::u16; }

  bool expands_palette() const {
    return colour_space_ == PHOTOMETRIC_PALETTE && pixels_ != Pixels::labels;
  }

  bool needs_conversion() const { return colour_space_ > PHOTOMETRIC_PALETTE; }

  void check_colour_space() const {
    const bool has_three_bands =
        colour_space_ == PHOTOMETRIC_YCBCR || colour_space_ == PHOTOMETRIC_CIELAB;
    const bool converts =
        stored_dtype_ == DType::u8 && bits_ == 8 &&
        (has_three_bands ? bands_ == 3 : colour_space_ == PHOTOMETRIC_SEPARATED && bands_ == 4);
    const bool is_odd_palette =
        colour_space_ == PHOTOMETRIC_PALETTE && (bands_ != 1 || !has_full_scale());
    if ((needs_conversion() && !converts) || is_odd_palette) {
      refuse("{} has {} bands of {} bits in TIFF's colour space {}; save it as grey or RGB", place_,
             bands_, bits_, colour_space_);
    }
  }

  // The pixels are stored in blocks: either tiles, or strips of whole rows.
  std::pair<int64_t, int64_t> block_size(const Shape& shape) const {
    if (TIFFIsTiled(tiff_.get()) != 0) {
      return {tiff_.tag<uint32_t>(TIFFTAG_TILELENGTH), tiff_.tag<uint32_t>(TIFFTAG_TILEWIDTH)};
    }
    return {std::min<int64_t>(tiff_.tag<uint32_t>(TIFFTAG_ROWSPERSTRIP, UINT32_MAX), shape[1]),
            shape[2]};
  }

  // A tile may be larger than a small image.
  void check_block_size(const Shape& shape) const {
    const auto [height, width] = block_size(shape);
    const int64_t max_pixels = std::max(4 * shape[1] * shape[2], (int64_t{1} << 24) / bands_);
    if (height == 0 || width == 0 || height > max_pixels / width) {
      refuse_damaged(fmt::format("it states blocks of {}x{}", height, width));
    }
  }

  void find_alpha(ImageHeader& header) const {
    uint16_t count = 0;
    const uint16_t* kinds = nullptr;
    TIFFGetField(tiff_.get(), TIFFTAG_EXTRASAMPLES, &count, &kinds);
    for (int extra = 0; extra < count && count < bands_; ++extra) {
      if (kinds[extra] == EXTRASAMPLE_ASSOCALPHA || kinds[extra] == EXTRASAMPLE_UNASSALPHA) {
        header.alpha = bands_ - count + extra;
        header.is_premultiplied = kinds[extra] == EXTRASAMPLE_ASSOCALPHA;
        return;
      }
    }
  }

  template <class Sample>
  void unpack_row(const std::byte* stored, std::span<Sample> row) const {
    if constexpr (std::is_same_v<Sample, float>) {
      lockstep::decode(stored_dtype_, stored, row);
    } else if (bits_ == 8 * sizeof(Sample)) {
      std::memcpy(row.data(), stored, row.size_bytes());
    } else {
      unpack_bits(stored, bits_, row);
    }
  }

  // The stored numbers, as {height, width, bands}. In a planar file a block holds one band.
  template <class Sample>
  std::vector<Sample> read_blocks(const Shape& shape) const {
    const auto [height, width] = block_size(shape);
    const bool is_planar = tiff_.tag<uint16_t>(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE;
    const int64_t block_bands = is_planar ? 1 : bands_;
    const int64_t row_bytes = ceil_div(width * block_bands * bits_, 8);
    const auto read = TIFFIsTiled(tiff_.get()) != 0 ? TIFFReadEncodedTile : TIFFReadEncodedStrip;
    // Left uninitialised, so that a truncated file touches little memory.
    const std::unique_ptr<std::byte[]> block(new std::byte[height * row_bytes]);
    std::vector<Sample> row(width * block_bands);
    std::vector<Sample> samples;
    uint32_t index = 0;
    for (int64_t band = 0; band < bands_; band += block_bands) {
      for (int64_t top = 0; top < shape[1]; top += height) {
        const int64_t rows = std::min(height, shape[1] - top);
        for (int64_t left = 0; left < shape[2]; left += width) {
          check_decoded(read(tiff_.get(), index++, block.get(), height * row_bytes) >=
                        rows * row_bytes);
          samples.resize(std::max<size_t>(samples.size(), (top + rows) * shape[2] * bands_));
          for (int64_t y = 0; y < rows; ++y) {
            unpack_row<Sample>(&block[y * row_bytes], row);
            Sample* out = &samples[((top + y) * shape[2] + left) * bands_ + band];
            const int64_t count = std::min(width, shape[2] - left) * block_bands;
            for (int64_t i = 0; i < count; ++i) {
              out[is_planar ? i * bands_ : i] = row[i];
            }
          }
        }
      }
    }
    return samples;
  }

  // Some codecs report an error and still return success.
  void check_decoded(bool succeeded) const {
    const std::string error = TiffFile::take_error();
    if (!succeeded || !error.empty()) {
      refuse_damaged(error.empty() ? "truncated" : error);
    }
  }

  // Stretches the levels, so that black is 0 and white is the highest Sample.
  template <class Sample>
  Bitmap read_levels(const Shape& shape) const {
    std::vector<Sample> samples = read_blocks<Sample>(shape);
    const uint32_t highest = (1U << bits_) - 1;
    constexpr uint32_t white = std::numeric_limits<Sample>::max();
    const bool is_inverted = colour_space_ == PHOTOMETRIC_MINISWHITE;
    if (pixels_ != Pixels::labels && (highest != white || is_inverted)) {
      for (size_t i = 0; i < samples.size(); ++i) {
        const uint32_t level = is_inverted && i % bands_ == 0 ? highest - samples[i] : samples[i];
        samples[i] = (level * white + highest / 2) / highest;
      }
    }
    return {shape, std::move(samples)};
  }

  // A palette has 16 bits a colour, of which writers fill the upper 8, or by mistake the lower.
  std::vector<uint8_t> palette_colours(const std::vector<uint16_t>& indices) const {
    const uint16_t* maps[3] = {};
    check(TIFFGetField(tiff_.get(), TIFFTAG_COLORMAP, &maps[0], &maps[1], &maps[2]) != 0);
    const bool fills_upper = std::ranges::any_of(maps, [&](const uint16_t* map) {
      return *std::max_element(map, map + (1 << bits_)) > 255;
    });
    std::vector<uint8_t> rgb;
    rgb.reserve(3 * indices.size());
    for (const uint16_t index : indices) {
      for (const uint16_t* map : maps) {
        rgb.push_back(fills_upper ? map[index] >> 8 : map[index]);
      }
    }
    return rgb;
  }

  // Asking for the file's own orientation keeps libtiff from flipping the image.
  std::vector<uint8_t> read_as_rgb(const Shape& shape, int orientation) const {
    const int64_t count = shape[1] * shape[2];
    const std::unique_ptr<uint32_t[]> pixels(new uint32_t[count]);
    check_decoded(TIFFReadRGBAImageOriented(tiff_.get(), shape[2], shape[1], pixels.get(),
                                            orientation, 1) != 0);
    std::vector<uint8_t> rgb(3 * count);
    for (int64_t i = 0; i < 3 * count; ++i) {
      rgb[i] = pixels[i / 3] >> (8 * (i % 3));
    }
    return rgb;
  }

  // A marker such as -9999 would be trained on as a measurement.
  void check_has_no_gaps(const std::vector<float>& numbers) const {
    const auto marker = static_cast<float>(tiff_.no_data_value());
    if (marker != 0 && pixels_ != Pixels::labels && std::ranges::count(numbers, marker) > 0) {
      refuse("{} has pixels without data, which it marks as {}; fill them, or remove the image",
             place_, marker);
    }
  }

  TiffFile tiff_{file_};
  int bits_ = 0;
  int64_t bands_ = 0;
  int colour_space_ = 0;
  DType stored_dtype_ = DType::u8;
};

}  // namespace

std::unique_ptr<Decoder> tiff_decoder(std::string_view file, const std::string& place,
                                      Pixels pixels) {
  return std::make_unique<TiffDecoder>(file, place, pixels);
}

}  // namespace lockstep::data
