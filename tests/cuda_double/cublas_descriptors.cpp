// cuBLASLt's descriptors. An attribute must have the size that cublasLt.h gives, and one that is
// not modelled ends the process.

#include <algorithm>

#include "cuda_double/cublas.hpp"

using namespace cuda_double;

namespace {

template <class Contents, class Opaque>
Contents& contents_of(Opaque* descriptor) {
  require(descriptor != nullptr, "a cuBLASLt descriptor is null");
  return *reinterpret_cast<Contents*>(descriptor);
}

template <class Contents, class Opaque>
cublasStatus_t create_descriptor(Opaque** descriptor, const Contents& contents) {
  *descriptor = reinterpret_cast<Opaque*>(new Contents(contents));
  return CUBLAS_STATUS_SUCCESS;
}

template <class Contents, class Opaque>
cublasStatus_t destroy_descriptor(Opaque* descriptor) {
  delete &contents_of<Contents>(descriptor);
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t set_attribute(T& field, const void* value, size_t bytes) {
  require(bytes == sizeof(T), "a cuBLASLt attribute of {} bytes was given {}", sizeof(T), bytes);
  std::memcpy(&field, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t get_attribute(T field, void* value, size_t bytes, size_t* written) {
  require(bytes == sizeof(T), "a cuBLASLt attribute of {} bytes was given {}", sizeof(T), bytes);
  std::memcpy(value, &field, bytes);
  *written = bytes;
  return CUBLAS_STATUS_SUCCESS;
}

[[noreturn]] void refuse_attribute(const char* of, int attribute) {
  end_with_fault(fmt::format("attribute {} of a cuBLASLt {} is not modelled", attribute, of));
}

void require_valid_layout(const LtLayout& layout, const char* name) {
  require(layout.rows > 0 && layout.columns > 0 && layout.count > 0, "an empty cuBLAS product");
  require(layout.leading >= layout.rows,
          "cuBLAS matrix {} has {} rows but a leading dimension of {}", name, layout.rows,
          layout.leading);
  require(std::max(layout.leading, layout.columns) <= INT32_MAX,
          "cuBLAS matrix {} is too large for 32 bits", name);
}

void require_valid_epilogue(const LtProblem& problem) {
  constexpr uint32_t modelled[] = {
      CUBLASLT_EPILOGUE_DEFAULT,   CUBLASLT_EPILOGUE_BIAS,     CUBLASLT_EPILOGUE_GELU,
      CUBLASLT_EPILOGUE_GELU_BIAS, CUBLASLT_EPILOGUE_GELU_AUX, CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
      CUBLASLT_EPILOGUE_DGELU,     CUBLASLT_EPILOGUE_BGRADA,   CUBLASLT_EPILOGUE_BGRADB};
  const LtOperation& op = problem.op;
  require(std::ranges::count(modelled, op.epilogue) == 1, "cuBLASLt's epilogue {} is not modelled",
          op.epilogue);
  require((op.bias != nullptr) == (problem.bias_length() > 0),
          "cuBLASLt's bias pointer must be set if and only if the epilogue uses it");
  require((op.aux != nullptr) == problem.uses_aux(),
          "cuBLASLt's auxiliary pointer must be set if and only if the epilogue uses it");
  require(!problem.uses_aux() || (op.aux_leading % 8 == 0 && op.aux_leading >= problem.m),
          "GELU's input has {} rows and a leading dimension of {}, which must be a multiple of 8",
          problem.m, op.aux_leading);
  require(!problem.has(CUBLASLT_EPILOGUE_BGRADA) || op.transform_a == CUBLAS_OP_N,
          "BGRADA needs A not to be transposed");
  require(!problem.has(CUBLASLT_EPILOGUE_BGRADB) || op.transform_b == CUBLAS_OP_T,
          "BGRADB needs B to be transposed");
  require(problem.d.count == 1 || op.epilogue <= CUBLASLT_EPILOGUE_BIAS,
          "of the epilogues of a batch, only a shared bias is modelled");
}

}  // namespace

namespace cuda_double {

LtProblem::LtProblem(cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t of_a,
                     cublasLtMatrixLayout_t of_b, cublasLtMatrixLayout_t of_c,
                     cublasLtMatrixLayout_t of_d)
    : op(contents_of<LtOperation>(operation)),
      a(contents_of<LtLayout>(of_a)),
      b(contents_of<LtLayout>(of_b)),
      d(contents_of<LtLayout>(of_d)),
      m(d.rows),
      n(d.columns),
      k(op.transform_a == CUBLAS_OP_N ? a.columns : a.rows) {
  require(of_c == of_d, "only one layout for C and D is modelled");
  require_valid_layout(a, "A");
  require_valid_layout(b, "B");
  require_valid_layout(d, "D");
  for (const int32_t transform : {op.transform_a, op.transform_b}) {
    require(transform == CUBLAS_OP_N || transform == CUBLAS_OP_T, "a cuBLAS transform is unknown");
  }
  const bool plain_b = op.transform_b == CUBLAS_OP_N;
  require(a.rows * a.columns == m * k && (plain_b ? b.rows : b.columns) == k &&
              (plain_b ? b.columns : b.rows) == n && a.count == d.count && b.count == d.count,
          "the sizes of cuBLAS's matrices do not fit");
  require(d.count == 1 || d.stride >= d.extent(), "the results of a cuBLAS batch overlap");
  require_valid_epilogue(*this);
}

int64_t LtProblem::bias_length() const {
  if (has(CUBLASLT_EPILOGUE_BGRADB)) {
    return n;
  }
  return has(CUBLASLT_EPILOGUE_BIAS) || has(CUBLASLT_EPILOGUE_BGRADA) ? m : 0;
}

std::string LtProblem::text() const {
  std::string text =
      fmt::format("{} of {}x{}x{}, transforms {} and {}, compute type {}, epilogue {}", d.count, m,
                  n, k, op.transform_a, op.transform_b, static_cast<int>(op.compute), op.epilogue);
  for (const LtLayout& layout : {a, b, d}) {
    text += fmt::format(", type {} by {} and {}", static_cast<int>(layout.type), layout.leading,
                        layout.stride);
  }
  return text;
}

LtAlgorithm LtAlgorithm::in(const cublasLtMatmulAlgo_t* algo) {
  static_assert(sizeof(LtAlgorithm) <= sizeof(cublasLtMatmulAlgo_t));
  require(algo != nullptr, "cuBLASLt was left to choose an algorithm, which may be unsafe");
  LtAlgorithm algorithm;
  std::memcpy(static_cast<void*>(&algorithm), algo, sizeof algorithm);
  return algorithm;
}

const LtPreference& preference_in(cublasLtMatmulPreference_t preference) {
  return contents_of<LtPreference>(preference);
}

}  // namespace cuda_double

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* matLayout, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t ld) {
  return create_descriptor(
      matLayout, LtLayout{type, static_cast<int64_t>(rows), static_cast<int64_t>(cols), ld});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) {
  return destroy_descriptor<LtLayout>(matLayout);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t matLayout,
                                                cublasLtMatrixLayoutAttribute_t attr,
                                                const void* buf, size_t sizeInBytes) {
  auto& layout = contents_of<LtLayout>(matLayout);
  switch (attr) {
    case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT:
      return set_attribute(layout.count, buf, sizeInBytes);
    case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET:
      return set_attribute(layout.stride, buf, sizeInBytes);
    default:
      refuse_attribute("layout", attr);
  }
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* matmulDesc,
                                        cublasComputeType_t computeType, cudaDataType_t scaleType) {
  require(computeType == CUBLAS_COMPUTE_32F || computeType == CUBLAS_COMPUTE_32F_FAST_TF32,
          "a cuBLAS product does not sum in fp32");
  require(scaleType == CUDA_R_32F, "cuBLAS's alpha and beta are not fp32");
  return create_descriptor(matmulDesc, LtOperation{computeType});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) {
  return destroy_descriptor<LtOperation>(matmulDesc);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void* buf,
                                              size_t sizeInBytes) {
  auto& op = contents_of<LtOperation>(matmulDesc);
  switch (attr) {
    case CUBLASLT_MATMUL_DESC_TRANSA:
      return set_attribute(op.transform_a, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_TRANSB:
      return set_attribute(op.transform_b, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE:
      return set_attribute(op.epilogue, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
      return set_attribute(op.bias, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER:
      return set_attribute(op.aux, buf, sizeInBytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD:
      return set_attribute(op.aux_leading, buf, sizeInBytes);
    default:
      refuse_attribute("operation", attr);
  }
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* pref) {
  return create_descriptor(pref, LtPreference{});
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) {
  return destroy_descriptor<LtPreference>(pref);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void* buf, size_t sizeInBytes) {
  auto& preference = contents_of<LtPreference>(pref);
  switch (attr) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES:
      return set_attribute(preference.workspace_bytes, buf, sizeInBytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK:
      return set_attribute(preference.reductions, buf, sizeInBytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES:
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES:
      return set_attribute(preference.alignment[attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES],
                           buf, sizeInBytes);
    default:
      refuse_attribute("preference", attr);
  }
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* algo,
                                                    cublasLtMatmulAlgoConfigAttributes_t attr,
                                                    void* buf, size_t sizeInBytes,
                                                    size_t* sizeWritten) {
  const LtAlgorithm algorithm = LtAlgorithm::in(algo);
  const auto give = [&](auto field) { return get_attribute(field, buf, sizeInBytes, sizeWritten); };
  switch (attr) {
    case CUBLASLT_ALGO_CONFIG_ID:
      return give(algorithm.id);
    case CUBLASLT_ALGO_CONFIG_TILE_ID:
      return give(uint32_t{CUBLASLT_MATMUL_TILE_128x128});
    case CUBLASLT_ALGO_CONFIG_STAGES_ID:
      return give(algorithm.stages);
    case CUBLASLT_ALGO_CONFIG_SPLITK_NUM:
      return give(algorithm.splits);
    case CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME:
      return give(algorithm.reduction);
    case CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION:
      return give(uint32_t{0});
    case CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID:
      return give(uint16_t{CUBLASLT_CLUSTER_SHAPE_AUTO});
    default:
      refuse_attribute("algorithm", attr);
  }
}

cublasStatus_t cublasLtMatmulAlgoCapGetAttribute(const cublasLtMatmulAlgo_t* algo,
                                                 cublasLtMatmulAlgoCapAttributes_t attr, void* buf,
                                                 size_t sizeInBytes, size_t* sizeWritten) {
  if (attr != CUBLASLT_ALGO_CAP_NUMERICAL_IMPL_FLAGS) {
    refuse_attribute("algorithm's capabilities", attr);
  }
  return get_attribute(LtAlgorithm::in(algo).flags, buf, sizeInBytes, sizeWritten);
}
