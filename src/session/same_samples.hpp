#pragma once

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

// Whether the data of `plan` is provably a copy, in another format, of the data of `stored`. That
// needs the old files, unchanged: every input value of the two is compared. The caller compares
// the fingerprints, which cover the targets. Collective.
bool is_converted_copy(World& world, const RunRecord& stored, const TrainingPlan& plan);

}  // namespace lockstep
