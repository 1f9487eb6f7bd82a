#pragma once

#include "lockstep/runtime/grain_runner.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

// Data-dependent initialisation: sets the `wanted` ones of the model's calibrated tensors from the
// run's first grain, in `state` and on the device, which holds that state. Collective; rank 0's
// `wanted` counts.
void calibrate(const RankContext& context, const TrainingPlan& job,
               const std::vector<std::string>& wanted, ModelState& state);

}  // namespace lockstep
