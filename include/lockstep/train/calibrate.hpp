#pragma once

#include "lockstep/runtime/grain_runner.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

// Data-dependent initialisation. Computes the model's calibrated tensors from the run's first
// grain, and writes those in rank 0's `wanted` to `state` and to the device, which must hold that
// state. Collective.
void calibrate(const RankContext& context, const TrainingPlan& plan,
               const std::vector<std::string>& wanted, ModelState& state);

}  // namespace lockstep
