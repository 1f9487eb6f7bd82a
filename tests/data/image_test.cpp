#include "data/image/image.hpp"

#include <tiffio.h>

#include <boost/test/unit_test.hpp>
#include <numeric>
#include <random>

#include "data/image/decoder.hpp"
#include "support/files.hpp"
#include "support/helpers.hpp"

using namespace lockstep;
using namespace lockstep::data;
using namespace lockstep::test;
using namespace std::string_literals;

namespace {

// One block of 16x16 pixels, whose stored bytes count up.
std::string tiff_bytes(int bands, int bits, int colour_space, int compression, bool is_tiled) {
  const Scratch scratch;
  TIFF* tiff = TIFFOpen(scratch.path("a.tif").c_str(), "w");
  const std::pair<uint32_t, int> tags[] = {
      {TIFFTAG_IMAGEWIDTH, 16},
      {TIFFTAG_IMAGELENGTH, 16},
      {TIFFTAG_SAMPLESPERPIXEL, bands},
      {TIFFTAG_BITSPERSAMPLE, bits},
      {TIFFTAG_PHOTOMETRIC, colour_space},
      {TIFFTAG_COMPRESSION, compression},
      {TIFFTAG_PLANARCONFIG, PLANARCONFIG_CONTIG},
      {TIFFTAG_ORIENTATION, ORIENTATION_RIGHTTOP},
      {is_tiled ? TIFFTAG_TILELENGTH : TIFFTAG_ROWSPERSTRIP, 16},
      {is_tiled ? TIFFTAG_TILEWIDTH : TIFFTAG_ROWSPERSTRIP, 16}};
  for (const auto& [tag, value] : tags) {
    TIFFSetField(tiff, tag, value);
  }
  if (bands == 2) {
    const uint16_t alpha = EXTRASAMPLE_UNASSALPHA;
    TIFFSetField(tiff, TIFFTAG_EXTRASAMPLES, 1, &alpha);
  }
  std::vector<uint8_t> block(16 * 16 * bands * bits / 8);
  std::iota(block.begin(), block.end(), 0);
  (is_tiled ? TIFFWriteEncodedTile : TIFFWriteEncodedStrip)(tiff, 0, block.data(),
                                                            std::ssize(block));
  TIFFClose(tiff);
  return read_file(scratch.path("a.tif"));
}

// "(no error)", or the refusal.
std::string outcome_of(const std::string& file) {
  return error_of([&] {
    ImageFormat format = image_format(file, "a.tif", Pixels::shown);
    format.shape = {format.shape[0], 3, 2};
    std::vector<std::byte> sample(element_count(format.shape) * byte_size(format.dtype));
    decode_image(file, "a.tif", Pixels::shown, format, {0, 0, 3, 2}, sample.data());
  });
}

}  // namespace

BOOST_AUTO_TEST_SUITE(data_images)

BOOST_AUTO_TEST_CASE(a_cut_exif_block_means_upright) {
  const std::string exif = "MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x07"s;
  BOOST_TEST(exif_orientation(exif) == 7);
  for (size_t length = 0; length < exif.size(); ++length) {
    BOOST_TEST(exif_orientation(exif.substr(0, length)) == 1);
  }
}

BOOST_AUTO_TEST_CASE(a_changed_tiff_is_read_or_refused_by_name) {
  const std::string files[] = {
      tiff_bytes(3, 8, PHOTOMETRIC_RGB, COMPRESSION_NONE, false),
      tiff_bytes(2, 16, PHOTOMETRIC_MINISBLACK, COMPRESSION_LZW, true),
      tiff_bytes(1, 1, PHOTOMETRIC_MINISWHITE, COMPRESSION_CCITTFAX4, false),
      tiff_bytes(4, 8, PHOTOMETRIC_SEPARATED, COMPRESSION_PACKBITS, true),
      tiff_bytes(1, 32, PHOTOMETRIC_MINISBLACK, COMPRESSION_ADOBE_DEFLATE, false)};
  std::mt19937 random(1);
  for (const std::string& file : files) {
    BOOST_TEST(outcome_of(file) == "(no error)");
    CHECK_CONTAINS(outcome_of(file.substr(0, file.size() / 2)), "a.tif is a damaged image");
    for (int trial = 0; trial < 300; ++trial) {
      // The tags are at the end.
      std::string changed = file;
      changed[file.size() - 1 - random() % 150] = static_cast<char>(random() % 40);
      const std::string outcome = outcome_of(changed);
      BOOST_TEST((outcome == "(no error)" || outcome.starts_with("a.tif")), outcome);
    }
  }
}

BOOST_AUTO_TEST_CASE(resampling_has_the_bits_of_plain_sums_in_the_order_of_the_taps) {
  std::mt19937 random(2);
  const auto side = [&] { return static_cast<int64_t>(1 + random() % 40); };
  for (int trial = 0; trial < 200; ++trial) {
    const int64_t height = side();
    const int64_t width = side();
    const AxisFilter rows(height, 0, static_cast<double>(height), side());
    const AxisFilter columns(width, 0, static_cast<double>(width), side());
    std::vector<float> plane(height * width);
    std::ranges::generate(plane, [&] { return static_cast<float>(random() % 2000) / 7 - 100; });

    std::vector<float> expected;
    for (int64_t y = 0; y < std::ssize(rows.first); ++y) {
      for (int64_t x = 0; x < std::ssize(columns.first); ++x) {
        float sum = 0;
        for (int64_t j = 0; j < columns.taps; ++j) {
          float column = 0;
          for (int64_t i = 0; i < rows.taps; ++i) {
            column += rows.weights[y * rows.taps + i] *
                      plane[(rows.first[y] + i) * width + columns.first[x] + j];
          }
          sum += columns.weights[x * columns.taps + j] * column;
        }
        expected.push_back(sum);
      }
    }
    std::vector<float> found;
    const auto read_row = [&](int64_t y, int64_t x, std::span<float> row) {
      std::copy_n(&plane[y * width + x], row.size(), row.begin());
    };
    resample(read_row, rows, columns,
             [&](std::span<float> row) { found.insert(found.end(), row.begin(), row.end()); });
    BOOST_REQUIRE(found == expected);
  }
}

BOOST_AUTO_TEST_SUITE_END()
