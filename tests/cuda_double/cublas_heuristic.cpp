// cuBLASLt's heuristic. It obeys the preference, and within that offers the bad algorithms first.

#include <algorithm>
#include <functional>

#include "cuda_double/cublas.hpp"

using namespace cuda_double;

namespace {

// With fp32 sums, cuBLAS takes two factors of one type, and gives a result of that type or fp32.
bool has_supported_types(const LtProblem& problem) {
  const cudaDataType type = problem.a.type;
  return problem.b.type == type && (problem.d.type == type || problem.d.type == CUDA_R_32F) &&
         (problem.op.compute == CUBLAS_COMPUTE_32F || type == CUDA_R_32F);
}

uint64_t input_flag(const LtProblem& problem) {
  if (problem.a.type == CUDA_R_32F) {
    return problem.op.compute == CUBLAS_COMPUTE_32F ? CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_32F
                                                    : CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_TF32;
  }
  return problem.a.type == CUDA_R_16F ? CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_16F
                                      : CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_16BF;
}

std::vector<LtAlgorithm> algorithms_for(const LtProblem& problem, const LtPreference& preference) {
  constexpr uint64_t fp32_sums = CUBLASLT_NUMERICAL_IMPL_FLAGS_ACCUMULATOR_32F;
  const uint64_t flags = fp32_sums | input_flag(problem);
  const int64_t results = problem.d.count * problem.m * problem.n;
  const auto split = [&](int32_t id, int64_t splits, uint32_t reduction) {
    const uint64_t workspace = splits == 1 ? 0 : splits * results * sizeof(float);
    return LtAlgorithm{
        id,       CUBLASLT_MATMUL_STAGES_64xAUTO, static_cast<int32_t>(splits), reduction, flags,
        workspace};
  };

  std::vector<LtAlgorithm> all;
  if (input_flag(problem) == CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_32F) {
    all.push_back({.id = 21, .flags = fp32_sums | CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_TF32});
  }
  if (problem.d.type != CUDA_R_32F && problem.k > 1) {
    for (const uint32_t in_16_bits :
         {CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE, CUBLASLT_REDUCTION_SCHEME_INPLACE}) {
      all.push_back(split(6, std::min<int64_t>(problem.k, 16), in_16_bits));
    }
  }
  for (int64_t splits = 2; splits <= std::min<int64_t>(problem.k, 16); ++splits) {
    const LtAlgorithm faulty = split(66, splits, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    if (faulty.drops_terms(problem.k)) {
      all.insert(all.end(), setting("CUDA_DOUBLE_HEURISTIC", "") == "bad-splits" ? 64 : 1, faulty);
    }
  }
  const bool is_aligned = std::ranges::min(preference.alignment) >= 16 &&
                          problem.a.has_aligned_columns() && problem.b.has_aligned_columns() &&
                          problem.d.has_aligned_columns();
  if (is_aligned) {
    // As on a GPU, a long sum is split if its results are too few to fill the card.
    if (problem.k >= 256 && results <= 256 * 256) {
      all.push_back(split(66, 3, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    }
    all.push_back(split(66, 1, CUBLASLT_REDUCTION_SCHEME_NONE));
  }
  all.push_back({.id = 1, .flags = flags});
  return all;
}

}  // namespace

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc, cublasLtMatrixLayout_t Adesc,
    cublasLtMatrixLayout_t Bdesc, cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
    cublasLtMatmulPreference_t preference, int requestedAlgoCount,
    cublasLtMatmulHeuristicResult_t heuristicResultsArray[], int* returnAlgoCount) {
  const auto held = lock();
  require_no_capture("cublasLtMatmulAlgoGetHeuristic");
  require(lightHandle != nullptr && requestedAlgoCount > 0, "a cuBLASLt query is incomplete");
  const LtProblem problem(operationDesc, Adesc, Bdesc, Cdesc, Ddesc);
  const LtPreference& wanted = preference_in(preference);
  const std::string mode = setting("CUDA_DOUBLE_HEURISTIC", "");
  *returnAlgoCount = 0;
  if (mode == "error") {
    return CUBLAS_STATUS_INTERNAL_ERROR;
  }
  if (!has_supported_types(problem) || problem.d.count > 65535 ||
      (mode == "no-epilogues" && problem.op.epilogue != CUBLASLT_EPILOGUE_DEFAULT)) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  for (LtAlgorithm& algorithm : algorithms_for(problem, wanted)) {
    if (*returnAlgoCount < requestedAlgoCount && (algorithm.reduction & ~wanted.reductions) == 0 &&
        algorithm.workspace_bytes <= wanted.workspace_bytes) {
      algorithm.problem = std::hash<std::string>()(problem.text());
      algorithm.alignment = wanted.alignment;
      cublasLtMatmulHeuristicResult_t& result = heuristicResultsArray[(*returnAlgoCount)++];
      result = {.workspaceSize = algorithm.workspace_bytes, .state = CUBLAS_STATUS_SUCCESS};
      std::memcpy(&result.algo, &algorithm, sizeof algorithm);
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}
