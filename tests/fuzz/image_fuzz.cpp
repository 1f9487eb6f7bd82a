// The code around libjpeg, libpng and libtiff: error recovery, EXIF, colour spaces, limits and
// scaling.

#include "data/image/image.hpp"
#include "fuzz/fuzz.hpp"

void lockstep::test::fuzz_image(std::string_view input) {
  const uint8_t choice = take_choice(input);
  const auto pixels = static_cast<data::Pixels>(choice % 3);
  const data::ImageFormat found = data::image_format(input, "image", pixels);
  const bool converts = found.shape[0] == 1 || found.shape[0] == 3;
  const int64_t channels = !converts ? found.shape[0] : (choice & 1) != 0 ? 1 : 3;
  const Shape shape = {channels, 1 + (choice >> 1 & 7), 1 + (choice >> 4)};
  // The bottom right corner, for which a JPEG is cropped before it is decoded.
  const data::Box box = {shape[1] / 2, shape[2] / 2, (shape[1] + 1) / 2, (shape[2] + 1) / 2};
  // A valid image this large is slow, and teaches nothing more.
  if (element_count(found.shape) < 1 << 20) {
    std::vector<std::byte> sample(element_count(shape) * byte_size(found.dtype));
    data::decode_image(input, "image", pixels, {shape, found.dtype}, box, sample.data());
  }
}
