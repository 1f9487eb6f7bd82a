#pragma once

#include "lockstep/runtime/grain_runner.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

// Data-dependent initialisation: computes the tensors that rank 0 names in `wanted` from the run's
// first grain, and writes them to `state` and to the device, which holds that state. Collective.
void calibrate(const RankContext& context, const TrainingPlan& plan,
               const std::vector<std::string>& wanted, ModelState& state);

}  // namespace lockstep
