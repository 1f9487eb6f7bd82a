#pragma once

#include "backend/cuda/kernel.hpp"

namespace lockstep::cuda {

// {stack, rows, inner} x {stack, inner, columns}, after the transpositions. All are row-major.
struct Product {
  MatMul op;
  int64_t stack;
  int64_t rows;
  int64_t inner;
  int64_t columns;
};

// A stack of row-major matrices, or of blocks of them.
struct Matrices {
  AnyArray values;
  int64_t row_length;
  int64_t stride;  // from one matrix to the next

  // The blocks that start at this corner of each.
  Matrices from(int64_t row, int64_t column = 0) const {
    return {values.part(row * row_length + column, 0), row_length, stride};
  }
};

// The factors have one dtype, and the result has that or fp32. The sums are always in fp32.
void multiply(const Context& ctx, const Product& product, const Matrices& a, const Matrices& b,
              const Matrices& result);

// For operands in any dtypes.
Kernel product_kernel(const Product& product, const Operand& a, const Operand& b, Setup& setup);

// A library takes its factors in one dtype, so two different ones are widened.
inline DType common_dtype(const Operand& a, const Operand& b) {
  return a.dtype == b.dtype ? a.dtype : DType::f32;
}

}  // namespace lockstep::cuda
