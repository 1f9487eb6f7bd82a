// Matrix products by cuBLAS.

#include "backend/cuda/products.hpp"

#include <cublas_v2.h>

#include "backend/cuda/calls.hpp"
#include "backend/cuda/copies.hpp"

namespace lockstep::cuda {
namespace {

cudaDataType cublas_type(const Matrices& matrices) {
  const DType dtype = matrices.values.dtype;
  if (dtype == DType::f32) {
    return CUDA_R_32F;
  }
  return dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_16F;
}

}  // namespace

// To column-major cuBLAS each row-major matrix looks transposed, so it computes C' = B' A'.
void multiply(const Context& ctx, const Product& product, const Matrices& a, const Matrices& b,
              const Matrices& result) {
  constexpr float alpha = 1;
  constexpr float beta = 0;
  const auto& [op, stack, rows, inner, columns] = product;
  const cublasOperation_t of_a = op.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N;
  const cublasOperation_t of_b = op.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N;
  const cublasComputeType_t sums =
      ctx.tf32 && cublas_type(a) == CUDA_R_32F ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  if (stack == 1) {
    LIBRARY_CALL(cublasGemmEx_64, ctx.cublas, of_b, of_a, columns, rows, inner, &alpha,
                 b.values.data, cublas_type(b), b.row_length, a.values.data, cublas_type(a),
                 a.row_length, &beta, result.values.data, cublas_type(result), result.row_length,
                 sums, CUBLAS_GEMM_DEFAULT);
    return;
  }
  LIBRARY_CALL(cublasGemmStridedBatchedEx_64, ctx.cublas, of_b, of_a, columns, rows, inner, &alpha,
               b.values.data, cublas_type(b), b.row_length, b.stride, a.values.data, cublas_type(a),
               a.row_length, a.stride, &beta, result.values.data, cublas_type(result),
               result.row_length, result.stride, stack, sums, CUBLAS_GEMM_DEFAULT);
}

Kernel product_kernel(const Product& product, const Operand& a, const Operand& b, Setup& setup) {
  const DType dtype = common_dtype(a, b);
  const Operand& output = setup.out(0);
  const Converted first(a, dtype, a.format(), setup);
  const Converted second(b, dtype, b.format(), setup);
  const Converted result(output, is_half(output.dtype) ? dtype : DType::f32, output.format(),
                         setup);
  const auto enqueue = [=](const Context& ctx) {
    const auto& [op, stack, rows, inner, columns] = product;
    multiply(ctx, product, {first.fetch(ctx), op.transpose_a ? rows : inner, rows * inner},
             {second.fetch(ctx), op.transpose_b ? inner : columns, inner * columns},
             {result.array(ctx), columns, rows * columns});
    result.put_back(ctx);
  };
  return {enqueue, true};
}

template <>
Kernel make_kernel(const MatMul& op, Setup& setup) {
  const Shape& shape = setup.out(0).shape;
  const int64_t rows = shape[shape.size() - 2];
  const int64_t columns = shape.back();
  const int64_t stack = setup.out(0).size() / (rows * columns);
  const int64_t inner = setup.in(0).size() / (stack * rows);
  return product_kernel({op, stack, rows, inner, columns}, setup.in(0), setup.in(1), setup);
}

}  // namespace lockstep::cuda
