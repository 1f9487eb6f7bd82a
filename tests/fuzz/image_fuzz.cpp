// The code around libjpeg and libpng: error recovery, colour spaces, limits and scaling.

#include "data/image/image.hpp"
#include "fuzz/fuzz.hpp"

void lockstep::test::fuzz_image(std::string_view input) {
  const uint8_t choice = take_choice(input);
  const Shape shape = {(choice & 1) != 0 ? 1 : 3, 1 + (choice >> 1 & 7), 1 + (choice >> 4)};
  // A valid image this large is slow, and teaches nothing more.
  if (element_count(data::image_shape(input, "image")) < 1 << 20) {
    std::vector<std::byte> pixels(element_count(shape));
    data::decode_image(input, "image", shape, pixels.data());
  }
}
