#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "data/box.hpp"
#include "lockstep/core/dtype.hpp"
#include "lockstep/core/shape.hpp"
#include "lockstep/formats/input_file.hpp"

namespace lockstep::data {

// Limits on input files, each above any real use. docs/data.md lists them.
inline constexpr int64_t max_axes = 8;
inline constexpr int64_t max_samples = int64_t{1} << 40;
inline constexpr int64_t max_sample_values = 1 << 30;
inline constexpr int64_t max_classes = 1 << 24;
inline constexpr int64_t max_header_bytes = 1 << 20;
inline constexpr int64_t max_line_bytes = 64 << 20;
inline constexpr int64_t max_columns = 1 << 22;
inline constexpr int64_t max_class_name_bytes = 1024;
inline constexpr int64_t max_image_pixels = 1 << 28;
inline constexpr int64_t max_image_file_bytes = 1 << 30;

struct ArrayHeader {
  std::string place;  // for messages: "train.h5:/x"
  DType dtype = DType::u8;
  Shape shape;            // as stored: the last axis is contiguous
  bool reversed = false;  // column-major, as in Fortran and MATLAB: users see the reverse shape
  bool big_endian = false;
  std::vector<std::string> dimensions;  // the axes' names, if the file gives them
};

// From NumPy's kind character (b, u, i or f) and item size. Refuses any other, naming `place`.
DType numpy_dtype(char kind, int64_t bytes, const std::string& place);

// A dense array as a file stores it. Its methods may be called from several threads at once.
class Array {
 public:
  // Refuses an empty array, and a shape beyond the limits.
  explicit Array(ArrayHeader stated);
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  virtual ~Array() = default;

  // Reads the indices [first, first + count) of one axis and all of the others, in stored order.
  virtual void read(int axis, int64_t first, int64_t count, std::byte* out) const = 0;

  // Reads one index of the first axis, but may leave `out` as it is outside this box of the last
  // two axes.
  virtual void read_box(int64_t index, const Box& /*box*/, std::byte* out) const {
    read(0, index, 1, out);
  }

  // Whether each index of the first axis is an image of a size of its own, which read_cut() needs.
  virtual bool holds_photos() const { return false; }
  virtual Shape photo_size(int64_t /*index*/) const { return {}; }  // {height, width}
  // Scales a box of the whole image to `size`, {height, width}.
  virtual void read_cut(int64_t /*index*/, const BoxChooser& /*choose*/, const Shape& /*size*/,
                        std::byte* /*out*/) const {}

  // A hint that this index of the first axis will be read soon.
  virtual void prefetch(int64_t /*index*/) const {}

  // The number of indices of this axis that are best read together, such as an HDF5 chunk's.
  virtual int64_t slab(int /*axis*/) const { return 1; }

  int64_t bytes() const { return element_count(header.shape) * byte_size(header.dtype); }
  Shape logical_shape() const;  // as NumPy or MATLAB shows it

  const ArrayHeader header;
};

using ArrayPointer = std::shared_ptr<const Array>;
using StoragePointer = std::shared_ptr<const Storage>;

struct StorageRange {
  StoragePointer storage;
  int64_t offset;
  int64_t bytes;
};

// The ranges, end to end.
StoragePointer concatenate(std::vector<StorageRange> ranges);

// Reverses the byte order of each item.
void swap_bytes(std::span<std::byte> items, int64_t item_bytes);

// An uncompressed array that starts at `offset`, with `gap` bytes of other data between the indices
// of its first axis. Refuses an array that the storage is too short for.
ArrayPointer raw_array(ArrayHeader header, StoragePointer storage, int64_t offset, int64_t gap = 0);

}  // namespace lockstep::data
