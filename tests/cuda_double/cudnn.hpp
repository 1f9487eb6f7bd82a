#pragma once

// What the double's cuDNN plans share. They stand in for cudnn_graphs.cpp, behind cudnn_plan.hpp.

#include <library_types.h>

#include "backend/cuda/cudnn_plan.hpp"
#include "cuda_double/library.hpp"

struct cudnnContext : cuda_double::LibraryHandle {};

namespace cuda_double {

inline cudaDataType library_type(lockstep::DType dtype) {
  using lockstep::DType;
  require(dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16,
          "only fp32, bf16 and fp16 are modelled");
  if (dtype == DType::f32) {
    return CUDA_R_32F;
  }
  return dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_16F;
}

// `bytes` reaches from the first element to the end of the last.
inline void require_cudnn_operand(const void* data, int64_t bytes, std::string_view what) {
  require_device_memory(data, bytes, what);
  require_aligned(data, 16, what);
}

inline void require_cudnn_workspace(const void* workspace, int64_t bytes) {
  if (bytes > 0) {
    require_device_memory(workspace, bytes, "the cuDNN workspace");
    require_aligned(workspace, 256, "the cuDNN workspace");
  }
}

inline void require_apart(const void* a, int64_t a_bytes, const void* b, int64_t b_bytes,
                          std::string_view what) {
  const auto a_start = reinterpret_cast<int64_t>(a);
  const auto b_start = reinterpret_cast<int64_t>(b);
  require(std::max(a_start, b_start) >= std::min(a_start + a_bytes, b_start + b_bytes),
          "{} overlap", what);
}

// Null for a problem that the double declines.
std::shared_ptr<const lockstep::cuda::CudnnPlan> plan_convolution(
    const lockstep::cuda::ConvProblem& problem);

}  // namespace cuda_double
