// IDX, the format of MNIST: two zero bytes, a type, the number of axes, each extent, the values.
// All of it is big-endian.

#include <map>

#include "data/readers/readers.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::data {
namespace {

const std::map<char, DType> idx_dtypes = {{0x08, DType::u8},  {0x09, DType::i8},
                                          {0x0B, DType::i16}, {0x0C, DType::i32},
                                          {0x0D, DType::f32}, {0x0E, DType::f64}};

}  // namespace

bool is_idx(const Storage& storage) {
  const std::string start = storage.text(0, 4);
  return start.size() == 4 && start[0] == 0 && start[1] == 0 && idx_dtypes.contains(start[2]);
}

ArrayPointer read_idx(const StoragePointer& storage, const std::string& place) {
  const std::string start = storage->text(0, 4);
  const int64_t axes = static_cast<unsigned char>(start.at(3));
  const std::string extents = storage->text(4, 4 * axes);
  if (std::ssize(extents) < 4 * axes) {
    refuse("{} is truncated within its IDX header", place);
  }
  Shape shape(axes);
  for (size_t at = 0; at < extents.size(); ++at) {
    shape[at / 4] = shape[at / 4] << 8 | static_cast<unsigned char>(extents[at]);
  }
  const int64_t offset = 4 + 4 * axes;
  const DType dtype = idx_dtypes.at(start[2]);
  ArrayPointer array = raw_array(
      {.place = place, .dtype = dtype, .shape = shape, .big_endian = true}, storage, offset);
  if (const int64_t extra = storage->size() - offset - array->bytes(); extra > 0) {
    refuse("{} is damaged: it has {} more than the {} values of its IDX header", place,
           counted(extra, "byte"), shape_text(shape));
  }
  return array;
}

}  // namespace lockstep::data
