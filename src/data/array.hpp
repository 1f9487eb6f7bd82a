#pragma once

#include <memory>
#include <string>

#include "data/element.hpp"
#include "lockstep/core/shape.hpp"
#include "lockstep/formats/input_file.hpp"

namespace lockstep::data {

struct ArrayHeader {
  std::string place;  // for messages: "train.h5:/x"
  DType element = DType::u8;
  Shape shape;            // as stored: the last axis is contiguous
  bool reversed = false;  // its author saw the axes in the opposite order, as Fortran and MATLAB do
  bool big_endian = false;
};

// A dense array as a file stores it. Its methods may be called from several threads at once.
class Array {
 public:
  // Refuses an empty array, and a shape beyond the limits.
  explicit Array(ArrayHeader stated);
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  virtual ~Array() = default;

  // The indices [first, first + count) of one axis with all of the others, as they are stored.
  virtual void read(int axis, int64_t first, int64_t count, std::byte* out) const = 0;

  // A hint that this index of the first axis will be read soon.
  virtual void expect(int64_t /*index*/) const {}

  // Reading fewer indices of this axis than a slab, from a multiple of it, saves next to nothing.
  virtual int64_t slab(int /*axis*/) const { return 1; }

  int64_t bytes() const { return element_count(header.shape) * byte_size(header.element); }
  Shape authors_shape() const;

  const ArrayHeader header;
};

using ArrayPointer = std::shared_ptr<const Array>;
using StoragePointer = std::shared_ptr<const Storage>;

// An array that lies uncompressed from `offset` on, with `gap` foreign bytes between the indices of
// its first axis. Refuses one that the storage is too short for.
ArrayPointer raw_array(ArrayHeader header, StoragePointer storage, int64_t offset, int64_t gap = 0);

}  // namespace lockstep::data
