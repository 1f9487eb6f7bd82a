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

  // Whether a run writes or removes a file of this path, which must start with path().
  bool reserves(const std::string& file) const;

  // Ascending.
  std::vector<int64_t> checkpoint_steps() const;

  // Refuses a folder that has checkpoints but no valid one: that run must not restart at step 0.
  NewestCheckpoint newest_checkpoint() const;

  // The methods below write, so the caller must hold the folder's RunLock.

  // Prepares to continue with `record`, from a checkpoint whose recipe is `stored_recipe` (empty
  // for a new run). Removes a killed run's partial files, sets aside whatever else the run would
  // overwrite, and writes recipe.ini. Returns a warning for each file that has a new name.
  std::vector<std::string> prepare(const RunRecord& record, const std::string& stored_recipe) const;
  // Makes best.h5 the checkpoint of `record`, if its validation is the best so far. That is a hard
  // link, unless the checkpoint may have links to frozen weights, whose paths must change.
  void mark_best(const RunRecord& record) const;
  // Removes the checkpoints beyond RunRecord::keep.
  void prune(const RunRecord& record) const;

 private:
  void remove_partial_files() const;
  std::string set_logs_aside() const;
  std::string keep_other_best(const RunRecord& record) const;

  std::string path_;
};

// A checkpoint file, or the newest valid checkpoint of a run folder.
Checkpoint open_run(const std::string& path, std::vector<std::string>& faults);

// The record of a run at step 0.
RunRecord new_record(const TrainingPlan& plan, const std::string& data_fingerprint);

// The record for resuming `stored` with this plan. A change of the recipe or the data is refused
// with its old and new values, unless `accept_changes`; then it is recorded. Moving the data is not
// a change, nor is a new length under which the learning rates so far would have been the same.
// `changed_files` names the data's files that differ; it is empty if the samples are the same.
RunRecord resumed_record(const RunRecord& stored, const TrainingPlan& plan,
                         const std::string& data_fingerprint, const std::string& changed_files,
                         bool accept_changes);

// Sets how many checkpoints the run keeps. `asked` is --keep, or -1; `steps` are those on the disk.
void record_keep(RunRecord& record, int64_t asked, const std::vector<int64_t>& steps,
                 const History& history);

// Adds a Departure if the ranks' machines differ from each other, or from the run's previous one.
void record_machines(RunRecord& record, const std::vector<std::string>& fingerprints_by_rank);

// Adds a problem's plan to the record. If the run has met the problem with another plan, on this
// machine, that is a Departure; one stands for all that follow it.
void record_kernel_plan(RunRecord& record, const std::string& problem, const std::string& plan);

}  // namespace lockstep
