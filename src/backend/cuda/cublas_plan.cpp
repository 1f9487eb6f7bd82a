// To column-major cuBLAS each row-major matrix looks transposed, so it computes C' = B' A'. Its
// matrix A is therefore our b, and its bias runs along our columns.

#include "backend/cuda/cublas_plan.hpp"

#include <cublasLt.h>

#include <vector>

#include "lockstep/core/format.hpp"

namespace lockstep::cuda {
namespace {

using Fused = MatMul::Fused;

cudaDataType cublas_type(DType dtype) {
  if (dtype == DType::f32) {
    return CUDA_R_32F;
  }
  return dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_16F;
}

const char* precision_name(DType dtype) {
  if (dtype == DType::f32) {
    return "fp32";
  }
  return dtype == DType::bf16 ? "bf16" : "fp16";
}

struct CublasEpilogue {
  cublasLtEpilogue_t code;
  const char* text;
  bool uses_bias;
  bool uses_gelu_input;
};

CublasEpilogue cublas_epilogue(const ProductProblem& problem) {
  using Row = CublasEpilogue;
  const bool bias = problem.has_bias;
  switch (problem.product.op.fused) {
    case Fused::gelu:
      return bias ? Row{CUBLASLT_EPILOGUE_GELU_BIAS, " bias gelu", true, false}
                  : Row{CUBLASLT_EPILOGUE_GELU, " gelu", false, false};
    case Fused::gelu_and_input:
      return bias ? Row{CUBLASLT_EPILOGUE_GELU_AUX_BIAS, " bias gelu_aux", true, true}
                  : Row{CUBLASLT_EPILOGUE_GELU_AUX, " gelu_aux", false, true};
    case Fused::gelu_gradient:
      return {CUBLASLT_EPILOGUE_DGELU, " dgelu", false, true};
    case Fused::sums_of_a:
      return {CUBLASLT_EPILOGUE_BGRADB, " bgradb", true, false};
    case Fused::sums_of_b:
      return {CUBLASLT_EPILOGUE_BGRADA, " bgrada", true, false};
    default:
      return bias ? Row{CUBLASLT_EPILOGUE_BIAS, " bias", true, false}
                  : Row{CUBLASLT_EPILOGUE_DEFAULT, "", false, false};
  }
}

// cuBLASLt's descriptors of a problem. They hold addresses, so each call builds its own.
struct CublasDescriptors {
  using Layout = Owned<cublasLtMatrixLayout_t>;

  CublasDescriptors(const ProductProblem& problem, void* bias, void* gelu_input) {
    const auto& [op, stack, rows, inner, columns] = problem.product;
    a = describe(problem.a, problem.factor_dtype, stack, op.transpose_a ? inner : rows,
                 op.transpose_a ? rows : inner);
    b = describe(problem.b, problem.factor_dtype, stack, op.transpose_b ? columns : inner,
                 op.transpose_b ? inner : columns);
    result = describe(problem.result, problem.result_dtype, stack, rows, columns);

    LIBRARY_CALL(cublasLtMatmulDescCreate, operation.out_param(),
                 problem.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F);
    const CublasEpilogue epilogue = cublas_epilogue(problem);
    set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA, op.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
    set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSB, op.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
    set<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue.code);
    if (epilogue.uses_bias) {
      set<void*>(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    }
    if (epilogue.uses_gelu_input) {
      set<void*>(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, gelu_input);
      set<int64_t>(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, columns);
    }
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    LIBRARY_CALL(cublasLtMatmulDescSetAttribute, operation, attribute, &value, sizeof(T));
  }

  static Layout describe(const MatrixLayout& matrix, DType dtype, int64_t stack, int64_t height,
                         int64_t width) {
    Layout layout(LIBRARY_FUNCTION(cublasLtMatrixLayoutDestroy));
    LIBRARY_CALL(cublasLtMatrixLayoutCreate, layout.out_param(), cublas_type(dtype), width, height,
                 matrix.row_length);
    if (stack > 1) {
      const auto count = static_cast<int32_t>(stack);
      LIBRARY_CALL(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                   &count, sizeof count);
      LIBRARY_CALL(cublasLtMatrixLayoutSetAttribute, layout,
                   CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &matrix.stride,
                   sizeof matrix.stride);
    }
    return layout;
  }

  Owned<cublasLtMatmulDesc_t> operation{LIBRARY_FUNCTION(cublasLtMatmulDescDestroy)};
  Layout a;
  Layout b;
  Layout result;
};

// The reduction schemes that keep the parts of a split sum in fp32. The in-place one is left out
// even for fp32 results: cuBLAS says that it adds the parts one at a time, but not in which order.
uint32_t fp32_reductions(const ProductProblem& problem) {
  return CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE |
         (problem.result_dtype == DType::f32 ? CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE : 0);
}

// The n of CUBLASLT_MATMUL_STAGES_nxAUTO. Other ids count as 1, which makes every uneven split
// suspect.
int64_t stage_size(uint32_t stages) {
  switch (stages) {
    case CUBLASLT_MATMUL_STAGES_8xAUTO:
      return 8;
    case CUBLASLT_MATMUL_STAGES_16xAUTO:
      return 16;
    case CUBLASLT_MATMUL_STAGES_32xAUTO:
      return 32;
    case CUBLASLT_MATMUL_STAGES_64xAUTO:
      return 64;
    case CUBLASLT_MATMUL_STAGES_128xAUTO:
      return 128;
    default:
      return 1;
  }
}

// NVIDIA's rule for its issue 6580689, in cuBLAS from 12.6.3 until 13.8. The wrong sum is the same
// on every layout, so no comparison of runs would show it.
bool has_split_k_fault(const CublasAlgorithm& algorithm, int64_t inner) {
  return algorithm.id == 66 && algorithm.splits > 1 && inner % algorithm.splits != 0 &&
         inner / algorithm.splits % stage_size(algorithm.stages) == 0;
}

CublasAlgorithm read_algorithm(const cublasLtMatmulAlgo_t& algo) {
  CublasAlgorithm algorithm;
  size_t written = 0;
  const auto read = [&](cublasLtMatmulAlgoConfigAttributes_t attribute, auto& value) {
    LIBRARY_CALL(cublasLtMatmulAlgoConfigGetAttribute, &algo, attribute, &value, sizeof value,
                 &written);
  };
  read(CUBLASLT_ALGO_CONFIG_ID, algorithm.id);
  read(CUBLASLT_ALGO_CONFIG_TILE_ID, algorithm.tile);
  read(CUBLASLT_ALGO_CONFIG_STAGES_ID, algorithm.stages);
  read(CUBLASLT_ALGO_CONFIG_SPLITK_NUM, algorithm.splits);
  read(CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, algorithm.reduction);
  read(CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, algorithm.option);
  read(CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, algorithm.cluster);
  LIBRARY_CALL(cublasLtMatmulAlgoCapGetAttribute, &algo, CUBLASLT_ALGO_CAP_NUMERICAL_IMPL_FLAGS,
               &algorithm.numerical_flags, sizeof algorithm.numerical_flags, &written);
  return algorithm;
}

// The heuristic's algorithms with one of these reduction schemes or none, fastest first.
std::vector<cublasLtMatmulHeuristicResult_t> candidates(cublasLtHandle_t handle,
                                                        const ProductProblem& problem,
                                                        uint32_t reductions) {
  constexpr int max_candidates = 16;
  // The heuristic reads only the alignment of these addresses.
  alignas(alignment_bytes) static std::byte stand_ins[2][alignment_bytes];
  const CublasDescriptors descriptors(problem, stand_ins[0], stand_ins[1]);

  Owned<cublasLtMatmulPreference_t> preference(LIBRARY_FUNCTION(cublasLtMatmulPreferenceDestroy));
  LIBRARY_CALL(cublasLtMatmulPreferenceCreate, preference.out_param());
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    LIBRARY_CALL(cublasLtMatmulPreferenceSetAttribute, preference, attribute, &value, sizeof value);
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{cublas_workspace_bytes});
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reductions);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, static_cast<uint32_t>(problem.b.alignment));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, static_cast<uint32_t>(problem.a.alignment));
  const auto of_result = static_cast<uint32_t>(problem.result.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, of_result);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, of_result);

  std::vector<cublasLtMatmulHeuristicResult_t> found(max_candidates);
  int count = 0;
  const cublasStatus_t status = LIBRARY_FUNCTION(cublasLtMatmulAlgoGetHeuristic)(
      handle, descriptors.operation, descriptors.b, descriptors.a, descriptors.result,
      descriptors.result, preference, max_candidates, found.data(), &count);
  // Some releases call a problem invalid when it is only its epilogue that they cannot serve, as
  // with a bias beside a weight of one row.
  const bool has_epilogue = cublas_epilogue(problem).code != CUBLASLT_EPILOGUE_DEFAULT;
  if (status == CUBLAS_STATUS_NOT_SUPPORTED ||
      (has_epilogue && status == CUBLAS_STATUS_INVALID_VALUE)) {
    return {};
  }
  check(status, ("cublasLtMatmulAlgoGetHeuristic for " + problem.text()).c_str());
  found.resize(count);
  return found;
}

class ChosenAlgorithm : public CublasPlan {
 public:
  ChosenAlgorithm(cublasLtHandle_t handle, const ProductProblem& problem,
                  const cublasLtMatmulHeuristicResult_t& choice)
      : handle_(handle), problem_(problem), choice_(choice) {}

  std::string text() const override {
    const CublasAlgorithm own = read_algorithm(choice_.algo);
    return fmt::format(
        "algo {} tile {} stages {} splits {} reduction {} option {} cluster {} workspace {}",
        own.id, own.tile, own.stages, own.splits, own.reduction, own.option, own.cluster,
        choice_.workspaceSize);
  }

  void enqueue(const ProductArrays& arrays, void* workspace, cudaStream_t stream) const override {
    constexpr float alpha = 1;
    constexpr float beta = 0;
    const CublasDescriptors descriptors(problem_, arrays.bias, arrays.gelu_input);
    LIBRARY_CALL(cublasLtMatmul, handle_, descriptors.operation, &alpha, arrays.b, descriptors.b,
                 arrays.a, descriptors.a, &beta, arrays.result, descriptors.result, arrays.result,
                 descriptors.result, &choice_.algo, workspace, cublas_workspace_bytes, stream);
  }

 private:
  cublasLtHandle_t handle_;
  ProductProblem problem_;
  cublasLtMatmulHeuristicResult_t choice_;
};

std::unique_ptr<CublasPlan> choose_algorithm(cublasLtHandle_t handle,
                                             const ProductProblem& problem) {
  // cuBLAS needs the leading dimension of GELU's input to be a multiple of 8.
  if (cublas_epilogue(problem).uses_gelu_input && problem.product.columns % 8 != 0) {
    return nullptr;
  }
  const uint32_t without_split_k = CUBLASLT_REDUCTION_SCHEME_NONE;
  for (const uint32_t reductions : {fp32_reductions(problem), without_split_k}) {
    for (const auto& candidate : candidates(handle, problem, reductions)) {
      if (candidate.state == CUBLAS_STATUS_SUCCESS &&
          is_safe(read_algorithm(candidate.algo), problem)) {
        return std::make_unique<ChosenAlgorithm>(handle, problem, candidate);
      }
    }
  }
  return nullptr;
}

// Some of cuBLASLt's kernels take at most 65,535 matrices. A power of two keeps the alignment.
constexpr int64_t max_stack = 1 << 15;

// A taller stack, as calls of max_stack matrices and a last one for the rest.
class StackInParts : public CublasPlan {
 public:
  StackInParts(const ProductProblem& problem, const CublasPlan* full, const CublasPlan* last)
      : problem_(problem), full_(full), last_(last) {}

  std::string text() const override { return full_->text() + ", then " + last_->text(); }

  void enqueue(const ProductArrays& arrays, void* workspace, cudaStream_t stream) const override {
    for (int64_t first = 0; first < problem_.product.stack; first += max_stack) {
      ProductArrays part = arrays;
      part.a += first * problem_.a.stride * byte_size(problem_.factor_dtype);
      part.b += first * problem_.b.stride * byte_size(problem_.factor_dtype);
      part.result += first * problem_.result.stride * byte_size(problem_.result_dtype);
      (first + max_stack < problem_.product.stack ? full_ : last_)
          ->enqueue(part, workspace, stream);
    }
  }

 private:
  ProductProblem problem_;
  const CublasPlan* full_;
  const CublasPlan* last_;
};

std::unique_ptr<CublasPlan> plan_in_parts(CublasPlanner& planner, const ProductProblem& problem) {
  ProductProblem part = problem;
  part.product.stack = max_stack;
  const CublasPlan* full = planner.plan(part);
  part.product.stack = (problem.product.stack - 1) % max_stack + 1;
  const CublasPlan* last = planner.plan(part);
  return full != nullptr && last != nullptr ? std::make_unique<StackInParts>(problem, full, last)
                                            : nullptr;
}

}  // namespace

ProductProblem::ProductProblem(const Product& sizes, DType of_factors, DType of_result,
                               bool allows_tf32)
    : product(sizes),
      factor_dtype(of_factors),
      result_dtype(of_result),
      tf32(allows_tf32 && of_factors == DType::f32),
      a{sizes.op.transpose_a ? sizes.rows : sizes.inner, sizes.rows * sizes.inner},
      b{sizes.op.transpose_b ? sizes.inner : sizes.columns, sizes.inner * sizes.columns},
      result{sizes.columns, sizes.rows * sizes.columns} {}

std::string ProductProblem::text() const {
  const auto& [op, stack, rows, inner, columns] = product;
  std::string text =
      fmt::format("matmul {}{} {}{} {}{}x{}x{}{}", tf32 ? "tf32" : precision_name(factor_dtype),
                  result_dtype == factor_dtype ? "" : " to fp32", op.transpose_a ? 't' : 'n',
                  op.transpose_b ? 't' : 'n', stack > 1 ? fmt::format("{} of ", stack) : "", rows,
                  inner, columns, cublas_epilogue(*this).text);
  const ProductProblem dense(product, factor_dtype, result_dtype, tf32);
  if (a != dense.a || b != dense.b || result != dense.result) {
    text += fmt::format(" ld {},{},{} stride {},{},{} align {},{},{}", a.row_length, b.row_length,
                        result.row_length, a.stride, b.stride, result.stride, a.alignment,
                        b.alignment, result.alignment);
  }
  return text;
}

bool is_safe(const CublasAlgorithm& algorithm, const ProductProblem& problem) {
  uint64_t barred = CUBLASLT_NUMERICAL_IMPL_FLAGS_ACCUMULATOR_16F;
  if (problem.factor_dtype == DType::f32 && !problem.tf32) {
    barred |= CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_TF32 | CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_16F |
              CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_16BF;
  }
  return (algorithm.numerical_flags & barred) == 0 &&
         (algorithm.reduction & ~fp32_reductions(problem)) == 0 &&
         !has_split_k_fault(algorithm, problem.product.inner);
}

CublasPlanner::CublasPlanner() : handle_(LIBRARY_FUNCTION(cublasLtDestroy)) {
  LIBRARY_CALL(cublasLtCreate, handle_.out_param());
}

const CublasPlan* CublasPlanner::plan(const ProductProblem& problem) {
  const std::string key = problem.text();
  if (!plans_.contains(key)) {
    plans_.emplace(key, problem.product.stack > max_stack ? plan_in_parts(*this, problem)
                                                          : choose_algorithm(handle_, problem));
  }
  return plans_.at(key).get();
}

}  // namespace lockstep::cuda
