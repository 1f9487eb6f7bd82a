#pragma once

#include <string>

#include "lockstep/runtime/grain_runner.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

struct Fault {
  std::string text;  // the op, its inputs' ranges and the data rows; empty if no grain showed one
  bool is_in_data = false;
};

// Runs a step's grains again, op by op, to find where its first NaN or infinity arose. Collective;
// every rank gets the fault of the first grain that has one. The device's sums are lost.
Fault replay_step(const RankContext& context, const TrainingPlan& plan, GrainRunner& runner,
                  const StepConstants& constants);

}  // namespace lockstep
