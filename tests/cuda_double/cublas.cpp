// cuBLASLt's products on a real column-major BLAS, with each algorithm's faults. It insists on the
// condition under which cuBLAS repeats its bits on several streams: a workspace for each.

#include "cuda_double/cublas.hpp"

#include <cblas.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

using namespace cuda_double;

namespace {

struct Stack : LtLayout {
  void* data;

  Stack(const LtLayout& layout, const void* start)
      : LtLayout(layout), data(const_cast<void*>(start)) {}

  const char* start() const { return static_cast<const char*>(data); }

  void require_valid(const char* name, size_t alignment) const {
    require_device_memory(data, bytes(),
                          fmt::format("cuBLAS matrix {} with leading dimension {}", name, leading));
    require_aligned(data, std::max<size_t>(alignment, element_bytes(type)),
                    fmt::format("cuBLAS matrix {}", name));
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

  std::vector<float> read(int64_t matrix = 0, bool tf32 = false) const {
    std::vector<float> dense(rows * columns);
    for_each(matrix,
             [&](int64_t to, int64_t from) { dense[to] = read_element(data, type, from, tf32); });
    return dense;
  }

  void write(const std::vector<float>& dense, int64_t matrix = 0) const {
    for_each(matrix, [&](int64_t from, int64_t to) { write_element(data, type, to, dense[from]); });
  }
};

// GELU(x) = x (1 + tanh(u)) / 2, where u = gelu_scale (x + gelu_cubic x^3).
constexpr double gelu_scale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double gelu_cubic = 0.044715;

float gelu(double x) {
  return static_cast<float>(x * (1 + std::tanh(gelu_scale * (x + gelu_cubic * x * x * x))) / 2);
}

float gelu_derivative(double x) {
  const double tanh = std::tanh(gelu_scale * (x + gelu_cubic * x * x * x));
  const double slope = gelu_scale * (1 + 3 * gelu_cubic * x * x);
  return static_cast<float>((1 + tanh + x * (1 - tanh * tanh) * slope) / 2);
}

// One call of cublasLtMatmul. The bias and the auxiliary matrix have D's type.
struct MatmulCall {
  LtProblem problem;
  LtAlgorithm algorithm;
  Stack a;
  Stack b;
  Stack d;
  Stack bias = {{d.type, problem.bias_length(), 1, problem.bias_length()}, problem.op.bias};
  Stack aux = {{d.type, problem.m, problem.n, problem.op.aux_leading}, problem.op.aux};

  // Returns the bytes that it moves.
  int64_t require_valid_operands() const {
    a.require_valid("A", algorithm.alignment[0]);
    b.require_valid("B", algorithm.alignment[1]);
    d.require_valid("D", std::max(algorithm.alignment[2], algorithm.alignment[3]));
    require(!d.overlaps(a) && !d.overlaps(b), "a cuBLAS result overlaps a factor");
    int64_t bytes = a.used_bytes() + b.used_bytes() + d.used_bytes();
    for (const Stack& extra : {bias, aux}) {
      if (extra.data != nullptr) {
        extra.require_valid("of an epilogue", 16);
        require(!extra.overlaps(d), "an operand of a cuBLAS epilogue overlaps the result");
        bytes += extra.used_bytes();
      }
    }
    return bytes + static_cast<int64_t>(algorithm.workspace_bytes);
  }

  // The terms [first, end) of each sum, from dense factors.
  std::vector<float> partial_sums(const std::vector<float>& of_a, const std::vector<float>& of_b,
                                  int64_t first, int64_t end) const {
    const bool plain_a = problem.op.transform_a == CUBLAS_OP_N;
    const bool plain_b = problem.op.transform_b == CUBLAS_OP_N;
    std::vector<float> sums(problem.m * problem.n);
    cblas_sgemm(CblasColMajor, plain_a ? CblasNoTrans : CblasTrans,
                plain_b ? CblasNoTrans : CblasTrans, problem.m, problem.n, end - first, 1,
                &of_a[plain_a ? first * a.rows : first], a.rows,
                &of_b[plain_b ? first : first * b.rows], b.rows, 0, sums.data(), problem.m);
    return sums;
  }

  // A split sum's parts are rounded to D's type, unless they are reduced in the compute type.
  float rounded_part(float value) const {
    if (algorithm.reduction == CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) {
      return value;
    }
    if (d.type == CUDA_R_16BF) {
      return __bfloat162float(__float2bfloat16_rn(value));
    }
    return d.type == CUDA_R_16F ? __half2float(__float2half_rn(value)) : value;
  }

  std::vector<float> product(int64_t matrix) const {
    const bool tf32 = (algorithm.flags & CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_TF32) != 0;
    const std::vector<float> of_a = a.read(matrix, tf32);
    const std::vector<float> of_b = b.read(matrix, tf32);
    const int64_t splits = algorithm.splits;
    if (splits == 1) {
      return partial_sums(of_a, of_b, 0, problem.k);
    }
    const int64_t terms = problem.k - (algorithm.drops_terms(problem.k) ? problem.k % splits : 0);
    std::vector<float> sums(problem.m * problem.n);
    for (int64_t i = 0; i < splits; ++i) {
      const auto part = partial_sums(of_a, of_b, terms * i / splits, terms * (i + 1) / splits);
      for (size_t at = 0; at < sums.size(); ++at) {
        sums[at] = rounded_part(sums[at] + rounded_part(part[at]));
      }
    }
    return sums;
  }

  // The factor is {bias_length, k}: A as it is, or B before its transposition.
  void write_bias_gradient(const Stack& factor) const {
    const std::vector<float> terms = factor.read();
    std::vector<float> sums(bias.rows);
    for (size_t at = 0; at < terms.size(); ++at) {
      sums[at % sums.size()] += terms[at];
    }
    bias.write(sums);
  }

  // The epilogue works on the fp32 sums, so only what it stores is rounded.
  void apply_epilogue(std::vector<float>& sums) const {
    if (problem.has(CUBLASLT_EPILOGUE_BIAS)) {
      const std::vector<float> terms = bias.read();
      for (size_t at = 0; at < sums.size(); ++at) {
        sums[at] += terms[at % terms.size()];
      }
    }
    if (problem.has(CUBLASLT_EPILOGUE_GELU_AUX)) {
      aux.write(sums);
    }
    if (problem.has(CUBLASLT_EPILOGUE_GELU)) {
      std::ranges::transform(sums, sums.begin(), gelu);
    } else if (problem.has(CUBLASLT_EPILOGUE_DGELU)) {
      std::ranges::transform(sums, aux.read(), sums.begin(),
                             [](float dy, float x) { return dy * gelu_derivative(x); });
    } else if (problem.has(CUBLASLT_EPILOGUE_BGRADA)) {
      write_bias_gradient(a);
    } else if (problem.has(CUBLASLT_EPILOGUE_BGRADB)) {
      write_bias_gradient(b);
    }
  }

  void run() const {
    for (int64_t matrix = 0; matrix < d.count; ++matrix) {
      std::vector<float> sums = product(matrix);
      apply_epilogue(sums);
      d.write(sums, matrix);
    }
  }
};

}  // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t* lightHandle) {
  *lightHandle = create_handle<cublasLtContext>("cublasLtCreate");
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) {
  destroy_handle(lightHandle, "cublasLtDestroy");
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

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_INTERNAL_ERROR ? "an internal operation failed"
                                                : "the function failed to launch on the GPU";
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
                              const void* alpha, const void* A, cublasLtMatrixLayout_t Adesc,
                              const void* B, cublasLtMatrixLayout_t Bdesc, const void* beta,
                              const void* C, cublasLtMatrixLayout_t Cdesc, void* D,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t* algo,
                              void* workspace, size_t workspaceSizeInBytes, cudaStream_t stream) {
  const auto held = lock();
  const LtProblem problem(computeDesc, Adesc, Bdesc, Cdesc, Ddesc);
  const LtAlgorithm algorithm = LtAlgorithm::in(algo);
  require(algorithm.problem == std::hash<std::string>()(problem.text()),
          "a cuBLAS algorithm was not chosen for {}", problem.text());
  require(*static_cast<const float*>(alpha) == 1 && *static_cast<const float*>(beta) == 0 && C == D,
          "only alpha 1, beta 0 and C = D are modelled");

  require(
      workspace != nullptr &&
          lightHandle->stream_of_workspace.try_emplace(workspace, stream).first->second == stream,
      "a stream that calls cuBLAS has no workspace of its own");
  require(workspaceSizeInBytes >= algorithm.workspace_bytes, "the cuBLAS workspace is too small");
  require_device_memory(workspace, workspaceSizeInBytes, "the cuBLAS workspace");
  require_aligned(workspace, 256, "the cuBLAS workspace");

  const MatmulCall call = {problem, algorithm, {problem.a, A}, {problem.b, B}, {problem.d, D}};
  const auto multiply = [=] {
    scribble(workspace, workspaceSizeInBytes);
    call.run();
  };
  lightHandle->stream = stream;
  return lightHandle->submit("cuBLAS", problem.text(), call.require_valid_operands(), multiply)
             ? CUBLAS_STATUS_SUCCESS
             : CUBLAS_STATUS_EXECUTION_FAILED;
}
