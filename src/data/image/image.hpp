#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "lockstep/core/shape.hpp"

// JPEG and PNG. Anything wrong with an image is refused, naming `place`.

namespace lockstep::data {

bool is_image(std::string_view start);

// {1 or 3, height, width}, from the header alone.
Shape image_shape(std::string_view file, const std::string& place);

// Resizes the image until it covers `shape`, {channels, height, width}, and writes the centre crop.
void decode_image(std::string_view file, const std::string& place, const Shape& shape,
                  std::byte* out);

}  // namespace lockstep::data
