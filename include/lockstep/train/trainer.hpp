#pragma once

#include <memory>

#include "lockstep/checkpoint/run_folder.hpp"
#include "lockstep/checkpoint/run_lock.hpp"
#include "lockstep/monitor/options.hpp"
#include "lockstep/train/evaluate.hpp"
#include "lockstep/train/step.hpp"
#include "lockstep/train/stopping.hpp"

namespace lockstep {

// When the trainer validates, monitors, saves and stops. None of it changes the result.
struct LoopOptions {
  int64_t validate_every = 0;  // steps; 0 for each epoch's end
  int64_t checkpoint_steps = 0;
  double checkpoint_seconds = 600;
  int64_t keep = 3;
  int64_t verify_every = 1000;
  int64_t stop_at_step = -1;
  MonitorOptions monitor;
};

// What a run carries from one job to the next, and where. Only rank 0 has a history and a lock.
struct RunState {
  RunFolder folder;
  RunRecord record;
  History history;
  ModelState state;         // as it was loaded; the trainer copies into it for each save
  int64_t saved_step = -1;  // of the newest checkpoint that says all that `record` does
  std::string saved_hash;
  std::vector<double> save_pauses;  // the seconds for which each save of this job held training up
  std::unique_ptr<RunLock> lock;
};

struct Outcome {
  ExitCode code = ExitCode::finished;
  std::string reason;  // why the run stopped before its end; empty if it finished
};

struct Training {
  const RankContext& context;
  const TrainingPlan& job;
  Stepper& stepper;
  Evaluator* validation;  // may be null
  const LoopOptions& operation;
  const Deadline& deadline;
  Observer& observer;
};

// Trains from the run's step until the end or a stop, and returns once that step is saved.
Outcome train(const Training& training, RunState& run);

}  // namespace lockstep
