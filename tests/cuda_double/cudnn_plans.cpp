// Takes the place of cudnn_graphs.cpp.

#include "cuda_double/attention.hpp"
#include "cuda_double/cudnn.hpp"

namespace lockstep::cuda {

std::shared_ptr<const CudnnPlan> build_cudnn_plan(const CudnnProblem& problem,
                                                  cudnnContext* handle) {
  const auto held = cuda_double::lock();
  cuda_double::require(handle != nullptr, "a cuDNN plan is built without a handle");
  cuda_double::require_no_capture("building a cuDNN plan");
  if (const auto* convolution = std::get_if<ConvProblem>(&problem)) {
    return cuda_double::plan_convolution(*convolution);
  }
  return cuda_double::plan_attention(std::get<AttentionProblem>(problem));
}

}  // namespace lockstep::cuda
