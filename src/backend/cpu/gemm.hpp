#pragma once

#include <cstdint>

#include "backend/cpu/kernel.hpp"

// Matrix products. Each element sums its terms first to last, in blocks whose edges follow from k
// and from whether `a` is transposed. So any part of c has the bits that it has in the whole.

namespace lockstep::cpu {

struct Matrix {
  const float* data;
  int64_t row_stride;
  int64_t column_stride = 1;

  Matrix from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// The right-hand matrix as the kernel reads it: in panels of panel_width() adjacent columns.
struct Panels {
  const float* data;
  int64_t row_stride;
  int64_t panel_stride;
};

// c {m, n} = a {m, k} times b {k, n}
struct Product {
  int64_t m;
  int64_t n;
  int64_t k;
  float* c;
  int64_t c_stride;
  bool adds = false;            // to what c holds
  const float* bias = nullptr;  // {n}, for each row, unless it `adds`
};

int64_t panel_width();
constexpr int64_t widest_panel = 64;  // a multiple of every panel_width()

// A row-major matrix, without packing. Its rows are read up to the next multiple of simd_lanes().
Panels panels_in_place(const float* b, int64_t row_stride);

int64_t packed_floats(int64_t k, int64_t n);
// `to` holds packed_floats(k, n).
Panels pack_panels(Matrix b, int64_t k, int64_t n, float* to);
Panels pack_panels(const Context& ctx, Matrix b, int64_t k, int64_t n, float* to);
// What pack_panels() has left at `packed`.
Panels packed_panels(const float* packed, int64_t k);

// For operands that fit in the cache. All terms are one block.
void multiply_small(const Product& product, Matrix a, Panels b);

// For operands of any size, with `scratch` of multiply_scratch_floats.
constexpr int64_t multiply_scratch_floats = 96 * 1024;
void multiply(const Product& product, Matrix a, Panels b, float* scratch);
void multiply(const Product& product, Matrix a, Matrix b, float* scratch);

// The same on the whole team, with multiply_scratch_bytes at the start of each thread's scratch.
constexpr int64_t multiply_scratch_bytes = multiply_scratch_floats * sizeof(float);
void multiply(const Context& ctx, const Product& product, Matrix a, Panels b);
void multiply(const Context& ctx, const Product& product, Matrix a, Matrix b);

}  // namespace lockstep::cpu
