#pragma once

#include <vector>

#include "lockstep/core/dtype.hpp"
#include "lockstep/core/shape.hpp"

namespace lockstep {

using Strides = std::vector<int64_t>;  // in elements

enum class MemoryFormat {
  row_major,
  channels_last,  // {N, C, H, W} stored as N, H, W, C
};

// The axes from the outermost in memory to the innermost.
std::vector<int> axes_in_memory(size_t rank, MemoryFormat format);
Strides dense_strides(const Shape& shape, MemoryFormat format = MemoryFormat::row_major);

// Where element `i`, counted in row-major order, lies from the first element.
int64_t strided_index(const Shape& shape, const Strides& strides, int64_t i);

// Calls `visit`, a lambda of the form []<class T>() {...}, with the C++ type of a graph's dtype.
// Half precision has none.
template <class Visit>
void visit_dtype(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::boolean:
      return visit.template operator()<bool>();
    case DType::u8:
      return visit.template operator()<uint8_t>();
    case DType::i32:
      return visit.template operator()<int32_t>();
    case DType::i64:
      return visit.template operator()<int64_t>();
    default:
      return visit.template operator()<float>();
  }
}

// Whether values of these types can meet in one op. Floats of any precision can.
inline bool same_kind(DType a, DType b) {
  return a == b || (is_float(a) && is_float(b));
}

// Element (i, j, ...) lies first + i * strides[0] + j * strides[1] + ... elements into its storage.
// Graphs hold boolean, u8, i32, i64 and f32, and after the autocast pass also f16 and bf16.
struct TensorType {
  Shape shape;
  DType dtype = DType::f32;
  Strides strides = dense_strides(shape);
  int64_t first = 0;

  int64_t size() const { return element_count(shape); }
  int64_t bytes() const;  // from the start of the storage to the end of the furthest element

  // With one channel or one pixel, a feature map is dense in both formats.
  bool is_dense(MemoryFormat format) const;
  // Of a dense tensor: row-major, unless only channels-last fits.
  MemoryFormat format() const;
};

}  // namespace lockstep
