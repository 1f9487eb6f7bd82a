#pragma once

// How double/list_problems.cpp passes cuDNN's problems to plan_problems.cpp.

#include <nlohmann/json.hpp>

#include "backend/cuda/cudnn_plan.hpp"

namespace lockstep {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WindowDim, size, stride, padding, dilation)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Window, rows, columns)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Conv, window, groups)

namespace cuda {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ConvProblem, result, conv, dtype, tf32, shapes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(AttentionProblem, backward, dtype, samples, heads, key_heads,
                                   queries, keys, depth, scale, causal, packed, dropout, bias_shape)

// The engine and its workspace, or null.
inline nlohmann::json plan_json(const std::shared_ptr<const CudnnPlan>& plan) {
  if (!plan) {
    return nullptr;
  }
  return {{"engine", plan->engine()}, {"workspace", plan->workspace_bytes()}};
}

}  // namespace cuda
}  // namespace lockstep
