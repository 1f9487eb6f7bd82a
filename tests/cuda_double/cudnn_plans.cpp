// Takes the place of cudnn_graphs.cpp.

#include "cuda_double/cudnn_plans.hpp"

#include "cuda_double/attention.hpp"
#include "cuda_double/cudnn.hpp"

cuda_double::PlanObserver& cuda_double::plan_observer() {
  static PlanObserver observer;
  return observer;
}

namespace lockstep::cuda {

std::shared_ptr<const CudnnPlan> build_cudnn_plan(const CudnnProblem& problem,
                                                  cudnnContext* handle) {
  using namespace cuda_double;
  const auto held = lock();
  require(handle != nullptr, "a cuDNN plan is built without a handle");
  require_no_capture("building a cuDNN plan");
  const auto* convolution = std::get_if<ConvProblem>(&problem);
  auto plan = convolution != nullptr ? plan_convolution(*convolution)
                                     : plan_attention(std::get<AttentionProblem>(problem));
  if (plan_observer()) {
    plan_observer()(problem, plan);
  }
  return plan;
}

}  // namespace lockstep::cuda
