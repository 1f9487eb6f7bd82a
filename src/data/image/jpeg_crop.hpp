#pragma once

#include <optional>
#include <string>

#include "data/box.hpp"

struct jpeg_decompress_struct;

namespace lockstep::data {

struct CroppedJpeg {
  std::string file;  // without quantisation tables, AC tables or colour space: they are unchanged
  Box box;           // where it lies in the whole image
};

// Cuts the blocks that cover `box` out of a JPEG without loss, after jpeg_read_header(). It checks
// every code of the file. There is no result for a file that is irregular in any way, or is not one
// Huffman-coded scan, or where decoding all of it is as fast.
std::optional<CroppedJpeg> crop_jpeg(const jpeg_decompress_struct& jpeg, const Box& box);

}  // namespace lockstep::data
