#pragma once

#include "backend/cuda/cublas_plan.hpp"
#include "backend/cuda/kernel.hpp"

namespace lockstep::cuda {

// A stack of row-major matrices, or of blocks of them, inside an operand.
struct Matrices {
  Operand storage;
  int64_t row_length;
  int64_t stride;     // from one matrix to the next
  int64_t first = 0;  // in elements

  // The blocks that start at this corner of each.
  Matrices from(int64_t row, int64_t column = 0) const {
    return {storage, row_length, stride, first + row * row_length + column};
  }
};

// One kernel from several, of which some call a library.
Kernel in_sequence(const std::vector<Kernel>& steps);

// A product of blocks, as one step of a larger kernel. The factors have one dtype, and the result
// has that or fp32.
Kernel block_product_kernel(const Product& product, const Matrices& a, const Matrices& b,
                            const Matrices& result, Setup& setup);

// The instruction's first output from whole operands, in any dtypes.
Kernel product_kernel(const Product& product, const Operand& a, const Operand& b, Setup& setup);

// A library takes its factors in one dtype, so two different ones are widened.
inline DType common_dtype(const Operand& a, const Operand& b) {
  return a.dtype == b.dtype ? a.dtype : DType::f32;
}

}  // namespace lockstep::cuda
