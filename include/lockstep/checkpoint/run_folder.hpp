#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

struct NewestCheckpoint {
  std::optional<Checkpoint> checkpoint;  // none if the folder has no checkpoint at all
  std::vector<std::string> faults;       // why each newer file was skipped
  std::vector<int64_t> steps;            // of all checkpoint files, valid or not
};

// The files in --out.
class RunFolder {
 public:
  explicit RunFolder(std::string path) : path_(std::move(path)) {}

  const std::string& path() const { return path_; }
  std::string recipe_path() const { return path_ + "/recipe.ini"; }
  std::string metrics_path() const { return path_ + "/metrics.jsonl"; }
  std::string tensorboard_path() const { return path_ + "/tensorboard"; }
  std::string cache_path() const { return path_ + "/cache"; }
  std::string best_path() const { return path_ + "/best.h5"; }
  std::string checkpoint_path(int64_t step) const;

  // metrics.jsonl and the event files.
  std::vector<std::string> log_paths() const;

  // Ascending.
  std::vector<int64_t> checkpoint_steps() const;

  // Refuses a folder that has checkpoints but no valid one: that run must not restart at step 0.
  NewestCheckpoint newest_checkpoint() const;

  // The methods below write, so the caller must hold the folder's RunLock.

  // Prepares to continue from `step`: removes a killed run's partial files, renames the damaged
  // checkpoints of later steps, and writes recipe.ini.
  void prepare(int64_t step, const Recipe& recipe) const;
  // Links best.h5 to the checkpoint of `record`, if its validation loss is the best so far.
  void mark_best(const RunRecord& record) const;
  // Removes all other checkpoints; 0 keeps all.
  void keep_newest(int64_t keep) const;

 private:
  std::string path_;
};

// A checkpoint file, or the newest valid checkpoint of a run folder.
Checkpoint open_run(const std::string& path, std::vector<std::string>& faults);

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
