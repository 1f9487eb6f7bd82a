#pragma once

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

// The record of a run at step 0.
RunRecord new_record(const TrainingPlan& plan, const std::string& data_fingerprint);

// The record for resuming `stored` with this plan. A change of the recipe or the data is refused
// with its old and new values, unless `accept_changes`; then it is recorded. Moving the data is not
// a change, nor is a new length under which the learning rates so far would have been the same.
RunRecord resumed_record(const RunRecord& stored, const TrainingPlan& plan,
                         const std::string& data_fingerprint, bool accept_changes);

// Adds a Departure if the ranks' machines differ from each other, or from the run's previous one.
void record_machines(RunRecord& record, const std::vector<std::string>& fingerprints_by_rank);

}  // namespace lockstep
