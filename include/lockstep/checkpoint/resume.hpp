#pragma once

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

// The record of a run at step 0.
RunRecord new_record(const TrainingPlan& job, const std::string& data_fingerprint);

// The record for going on from `stored` with this job. A change of the recipe or the data is
// refused with its old and new values, unless `accept_changes`; then it is recorded. Moving the
// data is no change, nor is a new length that leaves the rates so far as they were.
RunRecord continued_record(const RunRecord& stored, const TrainingPlan& job,
                           const std::string& data_fingerprint, bool accept_changes);

// Records, from this step on, machines that differ from each other or from the run's last one.
void record_machines(RunRecord& record, const std::vector<std::string>& fingerprints_by_rank);

}  // namespace lockstep
