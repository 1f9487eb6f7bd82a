#pragma once

// What the parts of the cuBLASLt double share: cublas_descriptors.cpp holds the attributes,
// cublas_heuristic.cpp offers algorithms, and cublas.cpp multiplies.

#include <cublasLt.h>

#include <array>
#include <map>
#include <string>

#include "cuda_double/library.hpp"

struct cublasLtContext : cuda_double::LibraryHandle {
  std::map<const void*, cudaStream_t> stream_of_workspace;
};

namespace cuda_double {

// A stack of column-major matrices.
struct LtLayout {
  cudaDataType type;
  int64_t rows;
  int64_t columns;
  int64_t leading;
  int32_t count = 1;
  int64_t stride = 0;

  int64_t extent() const { return leading * (columns - 1) + rows; }
  int64_t bytes() const { return (stride * (count - 1) + extent()) * element_bytes(type); }
  int64_t used_bytes() const { return count * rows * columns * element_bytes(type); }
  // Whether every column starts on a multiple of 16 bytes, given that the first does.
  bool has_aligned_columns() const {
    return leading * element_bytes(type) % 16 == 0 && stride * element_bytes(type) % 16 == 0;
  }
};

struct LtOperation {
  cublasComputeType_t compute;
  int32_t transform_a = CUBLAS_OP_N;
  int32_t transform_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  void* bias = nullptr;
  void* aux = nullptr;
  int64_t aux_leading = 0;
};

struct LtPreference {
  uint64_t workspace_bytes = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<uint32_t, 4> alignment = {256, 256, 256, 256};  // of A, B, C and D
};

// The contents of a cublasLtMatmulAlgo_t.
struct LtAlgorithm {
  int32_t id = 0;
  uint32_t stages = CUBLASLT_MATMUL_STAGES_UNDEFINED;
  int32_t splits = 1;
  uint32_t reduction = CUBLASLT_REDUCTION_SCHEME_NONE;
  uint64_t flags = 0;
  uint64_t workspace_bytes = 0;
  uint64_t problem = 0;                    // the hash of the one that it was offered for
  std::array<uint32_t, 4> alignment = {};  // as the preference promised

  static LtAlgorithm in(const cublasLtMatmulAlgo_t* algo);
  // Whether it has cuBLAS's split-K fault, and so loses the last k % splits terms.
  bool drops_terms(int64_t k) const { return id == 66 && k % splits != 0 && k / splits % 64 == 0; }
};

// D {m, n} = op(A) {m, k} x op(B) {k, n}. The constructor ends the process unless it is valid.
struct LtProblem {
  LtProblem(cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t of_a,
            cublasLtMatrixLayout_t of_b, cublasLtMatrixLayout_t of_c, cublasLtMatrixLayout_t of_d);

  bool has(cublasLtEpilogue_t part) const { return (op.epilogue & part) == uint32_t{part}; }
  bool uses_aux() const { return has(CUBLASLT_EPILOGUE_GELU_AUX) || has(CUBLASLT_EPILOGUE_DGELU); }
  // Of the bias or its gradient; 0 if there is none.
  int64_t bias_length() const;
  std::string text() const;

  LtOperation op;
  LtLayout a;
  LtLayout b;
  LtLayout d;
  int64_t m;
  int64_t n;
  int64_t k;
};

const LtPreference& preference_in(cublasLtMatmulPreference_t preference);

}  // namespace cuda_double
