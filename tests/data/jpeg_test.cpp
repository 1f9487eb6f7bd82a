// jpeglib.h needs FILE and size_t.
#include <cstdio>
// It must follow them.
#include <jpeglib.h>

#include <boost/test/unit_test.hpp>
#include <cstdlib>
#include <filesystem>
#include <random>

#include "data/image/image.hpp"
#include "data/image/jpeg_crop.hpp"
#include "data/samples.hpp"
#include "lockstep/data/raw_pixels.hpp"

using namespace lockstep;
using namespace lockstep::data;
using namespace lockstep::test;
using namespace std::string_literals;

namespace {

// The standard's distributions differ between libraries.
int from_to(std::mt19937& random, int64_t low, int64_t high) {
  return static_cast<int>(low + random() % (high - low + 1));
}

struct JpegKind {
  int height = 64;
  int width = 64;
  J_COLOR_SPACE colours = JCS_YCbCr;
  std::pair<int, int> sampling = {2, 2};  // of the first component: horizontal, vertical
  int quality = 90;
  bool has_own_tables = false;
  int restart_interval = 0;
  int orientation = 1;
  bool is_progressive = false;
  int seed = 0;
};

JpegKind random_jpeg_kind(std::mt19937& random) {
  constexpr J_COLOR_SPACE colours[] = {JCS_YCbCr, JCS_YCbCr, JCS_YCbCr, JCS_GRAYSCALE,
                                       JCS_RGB,   JCS_CMYK,  JCS_YCCK};
  constexpr std::pair<int, int> samplings[] = {{1, 1}, {2, 1}, {1, 2}, {2, 2},
                                               {4, 1}, {1, 4}, {3, 2}};
  return {.height = from_to(random, 1, 150),
          .width = from_to(random, 1, 150),
          .colours = colours[random() % std::size(colours)],
          .sampling = samplings[random() % std::size(samplings)],
          .quality = random() % 4 == 0 ? 100 : from_to(random, 10, 99),
          .has_own_tables = random() % 2 == 0,
          .restart_interval = random() % 3 == 0 ? from_to(random, 1, 12) : 0,
          .orientation = from_to(random, 1, 8),
          .seed = from_to(random, 0, 1 << 30)};
}

// Ramps with sharp edges, and noise that grows from none at the left.
std::string jpeg_bytes(const JpegKind& kind) {
  jpeg_compress_struct jpeg = {};
  jpeg_error_mgr errors = {};
  jpeg.err = jpeg_std_error(&errors);
  jpeg_create_compress(&jpeg);
  unsigned char* bytes = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&jpeg, &bytes, &size);
  const bool has_ink = kind.colours == JCS_CMYK || kind.colours == JCS_YCCK;
  jpeg.image_height = kind.height;
  jpeg.image_width = kind.width;
  jpeg.in_color_space = has_ink ? JCS_CMYK : JCS_RGB;
  jpeg.input_components = has_ink ? 4 : 3;
  jpeg_set_defaults(&jpeg);
  jpeg_set_colorspace(&jpeg, kind.colours);
  jpeg_set_quality(&jpeg, kind.quality, TRUE);
  for (int index = 0; index < jpeg.num_components; ++index) {
    jpeg.comp_info[index].h_samp_factor = index == 0 ? kind.sampling.first : 1;
    jpeg.comp_info[index].v_samp_factor = index == 0 ? kind.sampling.second : 1;
  }
  jpeg.optimize_coding = kind.has_own_tables ? TRUE : FALSE;
  jpeg.restart_interval = kind.restart_interval;
  if (kind.is_progressive) {
    jpeg_simple_progression(&jpeg);
  }
  jpeg_start_compress(&jpeg, TRUE);
  const std::string exif = "Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0"s +
                           static_cast<char>(kind.orientation);
  jpeg_write_marker(&jpeg, JPEG_APP0 + 1, reinterpret_cast<const JOCTET*>(exif.data()),
                    exif.size());
  std::minstd_rand random(kind.seed);
  std::vector<uint8_t> row(size_t{jpeg.image_width} * jpeg.input_components);
  for (size_t y = 0; y < jpeg.image_height; ++y) {
    for (size_t i = 0; i < row.size(); ++i) {
      const size_t x = i / jpeg.input_components;
      row[i] = (i % jpeg.input_components + 1) * (x + 2 * y) + random() % (1 + x / 16 * 20);
    }
    uint8_t* start = row.data();
    jpeg_write_scanlines(&jpeg, &start, 1);
  }
  jpeg_finish_compress(&jpeg);
  jpeg_destroy_compress(&jpeg);
  std::string file(reinterpret_cast<char*>(bytes), size);
  std::free(bytes);
  return file;
}

// It has the same coefficients, and is always decoded whole.
std::string progressive_twin(JpegKind kind) {
  kind.is_progressive = true;
  return jpeg_bytes(kind);
}

Box random_box(std::mt19937& random, const Shape& shape) {
  const int top = from_to(random, 0, shape[1] - 1);
  const int left = from_to(random, 0, shape[2] - 1);
  return {top, left, from_to(random, 1, shape[1] - top), from_to(random, 1, shape[2] - left)};
}

// With '?' where nothing is written.
std::string decoded_box(const std::string& file, const Shape& shape, const Box& box,
                        Pixels pixels = Pixels::shown) {
  std::string sample(element_count(shape), '?');
  decode_image(file, "a.jpg", pixels, {shape}, box, reinterpret_cast<std::byte*>(sample.data()));
  return sample;
}

std::string only_box(const std::string& whole, const Shape& shape, const Box& box) {
  std::string sample(whole.size(), '?');
  for (int64_t channel = 0; channel < shape[0]; ++channel) {
    for (int64_t y = box.top; y < box.bottom(); ++y) {
      const int64_t at = (channel * shape[1] + y) * shape[2] + box.left;
      sample.replace(at, box.width, whole, at, box.width);
    }
  }
  return sample;
}

std::optional<CroppedJpeg> cropped_jpeg(const std::string& file, const Box& box) {
  jpeg_decompress_struct jpeg = {};
  jpeg_error_mgr errors = {};
  jpeg.err = jpeg_std_error(&errors);
  jpeg_create_decompress(&jpeg);
  jpeg_mem_src(&jpeg, reinterpret_cast<const unsigned char*>(file.data()), file.size());
  jpeg_read_header(&jpeg, TRUE);
  std::optional<CroppedJpeg> crop = crop_jpeg(jpeg, box);
  jpeg_destroy_decompress(&jpeg);
  return crop;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(data_jpeg)

BOOST_AUTO_TEST_CASE(a_box_equals_that_part_of_the_whole_image) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const JpegKind kind = random_jpeg_kind(random);
    const std::string file = jpeg_bytes(kind);
    const std::string twin = progressive_twin(kind);
    const Pixels pixels = trial % 10 == 0 ? Pixels::raw : Pixels::shown;
    const Shape full = image_format(file, "a.jpg", pixels).shape;
    for (const int reduction : {1, 2, 4, 8}) {
      Shape shape = {random() % 2 == 0 ? 1 : 3, std::max<int64_t>(full[1] / reduction, 1),
                     std::max<int64_t>(full[2] / reduction, 1)};
      if (random() % 2 == 0) {
        shape[1] = from_to(random, (shape[1] + 1) / 2, shape[1] + 3);
        shape[2] = from_to(random, (shape[2] + 1) / 2, shape[2] + 3);
      }
      const std::string whole = decoded_box(twin, shape, {0, 0, shape[1], shape[2]}, pixels);
      const Box last_pixel = {shape[1] - 1, shape[2] - 1, 1, 1};
      for (const Box& box : {random_box(random, shape), random_box(random, shape), last_pixel}) {
        const std::string expected = only_box(whole, shape, box);
        BOOST_TEST_CONTEXT("trial " << trial << ", reduction " << reduction) {
          BOOST_REQUIRE(decoded_box(file, shape, box, pixels) == expected);
          BOOST_REQUIRE(decoded_box(twin, shape, box, pixels) == expected);
        }
      }
    }
  }
}

// Otherwise the test above could pass by decoding everything whole.
BOOST_AUTO_TEST_CASE(every_regular_file_of_one_scan_is_cropped) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 100; ++trial) {
    JpegKind kind = random_jpeg_kind(random);
    kind.height += 64;
    kind.width += 64;
    const std::optional<CroppedJpeg> crop = cropped_jpeg(jpeg_bytes(kind), {40, 40, 1, 1});
    BOOST_REQUIRE(crop.has_value());
    BOOST_TEST(crop->box.height * crop->box.width <= 8 * 64);
  }
  BOOST_TEST(!cropped_jpeg(progressive_twin({}), {40, 40, 1, 1}).has_value());
}

BOOST_AUTO_TEST_CASE(damage_has_one_outcome_whatever_the_box) {
  std::mt19937 random(3);
  int refusals = 0;
  for (int trial = 0; trial < 60; ++trial) {
    JpegKind kind = random_jpeg_kind(random);
    kind.height = kind.width = from_to(random, 40, 80);
    const std::string sound = jpeg_bytes(kind);
    const Shape shape = {3, kind.height, kind.width};
    for (int change = 0; change < 24; ++change) {
      // The Huffman tables and all after them, or just the end.
      const int64_t first = change % 8 < 4 ? sound.find("\xFF\xC4") : sound.size() - 6;
      const int at = from_to(random, first, std::ssize(sound) - 1);
      std::string file = sound;
      if (change % 4 == 0) {
        file.resize(at);
      } else if (change % 4 == 1) {
        file.erase(at, from_to(random, 1, 3));
      } else {
        file[at] = static_cast<char>(change % 4 == 2 ? random() : 0xFF);
      }
      const Box box = random_box(random, shape);
      std::string whole;
      std::string part;
      const std::string outcome = error_of([&] {
        whole = decoded_box(file, shape, {0, 0, shape[1], shape[2]});
      });
      BOOST_TEST_CONTEXT("trial " << trial << ", change " << change) {
        BOOST_REQUIRE_EQUAL(error_of([&] { part = decoded_box(file, shape, box); }), outcome);
        BOOST_REQUIRE(whole.empty() || part == only_box(whole, shape, box));
      }
      refusals += whole.empty() ? 1 : 0;
    }
  }
  BOOST_TEST(refusals > 400);
}

// Fails on a processor, compiler or libjpeg that gives other pixels.
BOOST_AUTO_TEST_CASE(the_pixels_are_the_same_on_every_machine) {
  std::mt19937 random(4);
  uint64_t hash = 0;
  for (int trial = 0; trial < 200; ++trial) {
    const std::string file = jpeg_bytes(random_jpeg_kind(random));
    const int largest = 128 >> trial % 5;
    const Shape shape = {3, from_to(random, 1, largest), from_to(random, 1, largest)};
    for (const unsigned char value : decoded_box(file, shape, {0, 0, shape[1], shape[2]})) {
      hash = (hash ^ value) * 0x100000001B3;
    }
  }
  BOOST_TEST(hash == 6689690887177691004U);
}

BOOST_AUTO_TEST_CASE(a_folder_is_augmented_as_its_whole_images_are) {
  const Scratch scratch;
  std::filesystem::create_directories(scratch.path("photos/a"));
  std::mt19937 random(5);
  std::string arrays;
  for (int index = 0; index < 10; ++index) {
    const JpegKind kind = random_jpeg_kind(random);
    write_file(scratch.path(fmt::format("photos/a/{}.jpg", index)), jpeg_bytes(kind));
    arrays += decoded_box(progressive_twin(kind), {3, 40, 48}, {0, 0, 40, 48});
  }
  write_file(scratch.path("whole.npy"), npy_bytes("'|u1'", "(10, 3, 40, 48)", arrays));
  for (const char* augment : {"resized-crop,flip", "crop,flip", "pad-crop:30", "flip"}) {
    const auto open = [&](Files::OptionList options) {
      options.insert(options.end(),
                     {{"augment", augment}, {"crop-size", "20"}, {"shuffle", "false"}});
      DataRequest request = request_for(options);
      request.reads_targets = false;
      request.assets[centre_crops_asset] = "1";  // a new run would cut from the whole photos
      return open_dataset(request);
    };
    const auto folder =
        open({{"data", scratch.path("photos")}, {"image-size", "40x48"}, {"channels", "3"}});
    const auto whole = open({{"data", scratch.path("whole.npy")}});
    for (int step = 0; step < 5; ++step) {
      const GrainSpan span = {.step = step, .samples = 10};
      BOOST_CHECK(folder->read(span).inputs[0].bytes == whole->read(span).inputs[0].bytes);
      BOOST_CHECK(folder->read_bytes(span).inputs[0].bytes ==
                  whole->read_bytes(span).inputs[0].bytes);
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()
