#pragma once

#include <library_types.h>

#include "cuda_double/cudnn.hpp"

namespace cuda_double {

// Null for a problem that the real cuDNN declines on an H100.
std::shared_ptr<const lockstep::cuda::CudnnPlan> plan_attention(
    const lockstep::cuda::AttentionProblem& problem);

}  // namespace cuda_double
