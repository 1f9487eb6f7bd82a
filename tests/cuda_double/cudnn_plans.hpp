#pragma once

#include <functional>

#include "backend/cuda/cudnn_plan.hpp"

namespace cuda_double {

using PlanObserver = std::function<void(const lockstep::cuda::CudnnProblem&,
                                        const std::shared_ptr<const lockstep::cuda::CudnnPlan>&)>;

// While it is set, it is given each problem that the back end asks about, and the double's answer.
PlanObserver& plan_observer();

}  // namespace cuda_double
