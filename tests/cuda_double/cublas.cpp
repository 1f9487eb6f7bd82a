// cuBLAS on a real column-major BLAS. It insists on the conditions under which cuBLAS repeats its
// bits on several streams: a stream and an aligned workspace for each handle.

#include <cblas.h>
#include <cublasLt.h>
#include <cublas_v2.h>

#include "cuda_double/library.hpp"

struct cublasContext : cuda_double::LibraryHandle {
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
};

using namespace cuda_double;

namespace {

// Column-major matrices.
struct Stack {
  const void* data;
  cudaDataType type;
  int64_t rows;
  int64_t columns;
  int64_t leading;
  int64_t stride;
  int64_t count;

  const char* start() const { return static_cast<const char*>(data); }
  int64_t extent() const { return leading * (columns - 1) + rows; }
  int64_t bytes() const { return (stride * (count - 1) + extent()) * element_bytes(type); }
  int64_t used_bytes() const { return count * rows * columns * element_bytes(type); }

  void require_valid(const char* name) const {
    require(leading >= rows, "cuBLAS matrix {} has {} rows but a leading dimension of {}", name,
            rows, leading);
    require_device_memory(data, bytes(),
                          fmt::format("cuBLAS matrix {} with leading dimension {}", name, leading));
    require_aligned(data, element_bytes(type), "a cuBLAS matrix");
  }

  bool overlaps(const Stack& other) const {
    return start() < other.start() + other.bytes() && other.start() < start() + bytes();
  }

  // Calls visit(place in a dense matrix, place in the stack).
  template <class Visit>
  void for_each(int64_t matrix, Visit visit) const {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = 0; row < rows; ++row) {
        visit(column * rows + row, matrix * stride + column * leading + row);
      }
    }
  }

  std::vector<float> read(int64_t matrix, bool tf32) const {
    std::vector<float> dense(rows * columns);
    for_each(matrix,
             [&](int64_t to, int64_t from) { dense[to] = read_element(data, type, from, tf32); });
    return dense;
  }
};

}  // namespace

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = create_handle<cublasContext>("cublasCreate");
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  destroy_handle(handle, "cublasDestroy");
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetProperty(libraryPropertyType type, int* value) {
  *value = type == MAJOR_VERSION ? CUBLAS_VER_MAJOR : 0;
  return CUBLAS_STATUS_SUCCESS;
}

size_t cublasLtGetVersion() {
  return std::stoul(setting("CUDA_DOUBLE_CUBLAS_VERSION", std::to_string(CUBLAS_VERSION).c_str()));
}

cublasStatus_t cublasLtGetProperty(libraryPropertyType type, int* value) {
  const auto version = static_cast<int>(cublasLtGetVersion());
  const int parts[] = {version / 10000, version / 100 % 100, version % 100};
  *value = parts[type];
  return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED ? "the requested functionality is not supported"
                                               : "the GPU program failed to execute";
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId) {
  handle->stream = streamId;
  handle->workspace = nullptr;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace,
                                  size_t workspaceSizeInBytes) {
  const auto held = lock();
  require_device_memory(workspace, workspaceSizeInBytes, "the cuBLAS workspace");
  require_aligned(workspace, 256, "the cuBLAS workspace");
  handle->workspace = workspace;
  handle->workspace_bytes = workspaceSizeInBytes;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->math = mode;
  return CUBLAS_STATUS_SUCCESS;
}

// With fp32 sums, cuBLAS takes two factors of one type, and gives a result of that type or fp32.
cublasStatus_t cublasGemmStridedBatchedEx_64(
    cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int64_t m, int64_t n,
    int64_t k, const void* alpha, const void* A, cudaDataType Atype, int64_t lda, long long strideA,
    const void* B, cudaDataType Btype, int64_t ldb, long long strideB, const void* beta, void* C,
    cudaDataType Ctype, int64_t ldc, long long strideC, int64_t batchCount,
    cublasComputeType_t computeType, cublasGemmAlgo_t algo) {
  const auto held = lock();
  const bool tf32 = computeType == CUBLAS_COMPUTE_32F_FAST_TF32;
  require(tf32 || computeType == CUBLAS_COMPUTE_32F, "a cuBLAS product does not sum in fp32");
  if (Atype != Btype || (Ctype != Atype && Ctype != CUDA_R_32F) || (tf32 && Atype != CUDA_R_32F)) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  const bool keeps_sums = (handle->math & CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) != 0;
  require(Ctype == CUDA_R_32F || keeps_sums, "cuBLAS may add the parts of a sum in 16 bits");
  require((handle->math & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) == 0 &&
              algo == CUBLAS_GEMM_DEFAULT,
          "only cuBLAS's default math and algorithm are modelled");
  require(*static_cast<const float*>(alpha) == 1 && *static_cast<const float*>(beta) == 0,
          "only alpha 1 and beta 0 are modelled");
  require(handle->workspace != nullptr, "a cuBLAS handle has no workspace of its own");
  require(m > 0 && n > 0 && k > 0 && batchCount > 0, "an empty cuBLAS product");

  const bool plain_a = transa == CUBLAS_OP_N;
  const bool plain_b = transb == CUBLAS_OP_N;
  const Stack a = {A, Atype, plain_a ? m : k, plain_a ? k : m, lda, strideA, batchCount};
  const Stack b = {B, Btype, plain_b ? k : n, plain_b ? n : k, ldb, strideB, batchCount};
  const Stack c = {C, Ctype, m, n, ldc, strideC, batchCount};
  a.require_valid("A");
  b.require_valid("B");
  c.require_valid("C");
  require(!c.overlaps(a) && !c.overlaps(b), "a cuBLAS result overlaps a factor");
  require(batchCount == 1 || strideC >= c.extent(), "the results of a cuBLAS batch overlap");

  const auto multiply = [=, workspace = handle->workspace, bytes = handle->workspace_bytes] {
    scribble(workspace, bytes);
    std::vector<float> sums(m * n);
    for (int64_t i = 0; i < batchCount; ++i) {
      cblas_sgemm(CblasColMajor, plain_a ? CblasNoTrans : CblasTrans,
                  plain_b ? CblasNoTrans : CblasTrans, m, n, k, 1, a.read(i, tf32).data(), a.rows,
                  b.read(i, tf32).data(), b.rows, 0, sums.data(), m);
      c.for_each(i, [&](int64_t from, int64_t to) { write_element(C, Ctype, to, sums[from]); });
    }
  };
  const std::string problem =
      fmt::format("{} of {}x{}x{}, transposes {} and {}, types {} and {}", batchCount, m, n, k,
                  !plain_a, !plain_b, static_cast<int>(Atype), static_cast<int>(Ctype));
  return handle->submit("cuBLAS", problem, a.used_bytes() + b.used_bytes() + c.used_bytes(),
                        multiply)
             ? CUBLAS_STATUS_SUCCESS
             : CUBLAS_STATUS_EXECUTION_FAILED;
}

cublasStatus_t cublasGemmEx_64(cublasHandle_t handle, cublasOperation_t transa,
                               cublasOperation_t transb, int64_t m, int64_t n, int64_t k,
                               const void* alpha, const void* A, cudaDataType Atype, int64_t lda,
                               const void* B, cudaDataType Btype, int64_t ldb, const void* beta,
                               void* C, cudaDataType Ctype, int64_t ldc,
                               cublasComputeType_t computeType, cublasGemmAlgo_t algo) {
  return cublasGemmStridedBatchedEx_64(handle, transa, transb, m, n, k, alpha, A, Atype, lda, 0, B,
                                       Btype, ldb, 0, beta, C, Ctype, ldc, 0, 1, computeType, algo);
}
