#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/session/session.hpp"

namespace lockstep {

// Runs `action` on rank 0, the only rank that touches the run folder, which therefore need not be
// on a shared file system. A large file or a dead node's lock may take longer than the hang
// timeout, so rank 0 goes on answering the other ranks meanwhile. Collective.
void run_root_io(World& world, const std::function<void()>& action);

// Fills in a RunState, from its folder's newest checkpoint or for a new run. A Session calls the
// functions in the order below.
class RunLoader {
 public:
  // Reads the newest checkpoint, if there is a folder. This and the next three are collective.
  RunLoader(World& world, RunState& run);
  // Puts the hash of --init-from into the recipe, so that other weights count as a change and a
  // moved file does not.
  void pin_initial_weights(TrainingPlan& plan);
  // Refuses a change of the recipe or the data, and ranks whose inputs differ.
  void make_record(const TrainingPlan& plan, const Dataset* validation,
                   const SessionOptions& options);
  void load_state(const TrainingPlan& plan);
  // The only function here that writes. For rank 0.
  void lock_and_prepare_folder();

  const std::optional<RunRecord>& stored() const { return stored_; }  // none for a new run
  const std::vector<std::string>& to_calibrate() const { return to_calibrate_; }
  std::vector<std::string> warnings() const;

 private:
  std::string load_initial_weights(const TrainingPlan& plan);

  World& world_;
  RunState& run_;
  std::optional<RunRecord> stored_;
  NewestCheckpoint newest_;  // from here on, only rank 0 has them
  std::vector<std::string> to_calibrate_;
  std::vector<std::string> weight_warnings_;
};

}  // namespace lockstep
