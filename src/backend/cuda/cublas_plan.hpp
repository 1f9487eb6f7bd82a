#pragma once

// The interface to cuBLASLt: a description of a matrix product in, a plan out, then enqueue.

#include <cuda_runtime_api.h>

#include <map>
#include <memory>
#include <string>

#include "backend/cuda/calls.hpp"
#include "lockstep/backend/device.hpp"

struct cublasLtContext;

namespace lockstep::cuda {

// NVIDIA's advice for Hopper. It is a constant because its size steers cuBLAS's choice of kernel.
inline constexpr int64_t cublas_workspace_bytes = 32 << 20;

// {stack, rows, inner} x {stack, inner, columns}, after the transpositions. All are row-major.
struct Product {
  MatMul op;
  int64_t stack;
  int64_t rows;
  int64_t inner;
  int64_t columns;
};

struct MatrixLayout {
  int64_t row_length;                   // in elements
  int64_t stride;                       // from one matrix of the stack to the next
  int64_t alignment = alignment_bytes;  // of the first element's address

  bool operator==(const MatrixLayout&) const = default;
};

// All that the choice of an algorithm depends on. The sums are always in fp32.
struct ProductProblem {
  // With dense, aligned operands and no bias.
  ProductProblem(const Product& sizes, DType of_factors, DType of_result, bool allows_tf32);

  // Unique to the problem, as "matmul bf16 nt 8192x768x2304 bias".
  std::string text() const;

  Product product;
  DType factor_dtype;
  DType result_dtype;  // the factors' or fp32; also that of the bias, GELU's input and the sums
  bool tf32;
  bool has_bias = false;
  MatrixLayout a;
  MatrixLayout b;
  MatrixLayout result;
};

// Device addresses. The last two are dense and aligned to alignment_bytes, or null if unused.
struct ProductArrays {
  const std::byte* a;
  const std::byte* b;
  std::byte* result;
  std::byte* bias = nullptr;  // or the column sums, which are a bias's gradient
  std::byte* gelu_input = nullptr;
};

// An algorithm, as cublasLtMatmulAlgoConfigGetAttribute() and its capabilities describe it.
struct CublasAlgorithm {
  int32_t id = 0;
  uint32_t tile = 0;
  uint32_t stages = 0;
  int32_t splits = 1;  // of the inner axis, "split-K"
  uint32_t reduction = 0;
  uint32_t option = 0;
  uint16_t cluster = 0;
  uint64_t numerical_flags = 0;
};

// Whether the algorithm keeps the problem's precision, and avoids cuBLAS's split-K fault.
bool is_safe(const CublasAlgorithm& algorithm, const ProductProblem& problem);

class CublasPlan {
 public:
  virtual ~CublasPlan() = default;
  // The algorithm and its workspace, for KernelPlan::plan.
  virtual std::string text() const = 0;
  // cuBLAS repeats its bits on concurrent streams only if each has its own workspace, which here
  // has cublas_workspace_bytes.
  virtual void enqueue(const ProductArrays& arrays, void* workspace, cudaStream_t stream) const = 0;
};

class CublasPlanner {
 public:
  CublasPlanner();

  // The first safe algorithm in the heuristic's order, or null if there is none. The plan lives as
  // long as the planner.
  const CublasPlan* plan(const ProductProblem& problem);

 private:
  Owned<cublasLtContext*> handle_;
  std::map<std::string, std::unique_ptr<CublasPlan>> plans_;  // by ProductProblem::text()
};

}  // namespace lockstep::cuda
