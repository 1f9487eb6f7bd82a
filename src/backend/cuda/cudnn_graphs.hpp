#pragma once

// cuDNN can plan for a GPU that is only described, which lets a machine without one test the plans.

#include "backend/cuda/cudnn_plan.hpp"

namespace lockstep::cuda {

// cuDNN's description of a GPU of this machine, as JSON.
std::string describe_for_cudnn(int gpu);

// As build_cudnn_plan(), but the plan cannot run. `architecture` is 90 for compute capability 9.0.
std::shared_ptr<const CudnnPlan> build_cudnn_plan(const CudnnProblem& problem,
                                                  const std::string& description, int architecture);

}  // namespace lockstep::cuda
