#pragma once

#include <memory>
#include <optional>

#include "lockstep/checkpoint/run_folder.hpp"
#include "lockstep/checkpoint/run_lock.hpp"
#include "lockstep/core/stopwatch.hpp"
#include "lockstep/monitor/monitor.hpp"
#include "lockstep/train/evaluate.hpp"
#include "lockstep/train/plan_ledger.hpp"
#include "lockstep/train/spot_check.hpp"
#include "lockstep/train/step.hpp"
#include "lockstep/train/stopping.hpp"

namespace lockstep {

// When the trainer validates, monitors, saves and stops. None of it changes a step's result.
struct LoopOptions {
  int64_t validate_every = 0;  // steps; 0 for each epoch's end
  int64_t checkpoint_steps = 0;
  double checkpoint_seconds = 600;
  int64_t keep = -1;  // newest checkpoints; 0 for all, and -1 for as many as before, or else 3
  int64_t verify_every = 1000;
  int64_t spot_check_every = 500;
  int64_t stop_at_step = -1;
  MonitorOptions monitor;
  ValidationOptions validation;
  // A session sets these two.
  bool saves_from_snapshot = true;
  KnownAnswerTest known_answers;
};

// What a run carries from one job to the next, and where. Only rank 0 has a history and a lock.
struct RunState {
  RunFolder folder;
  RunRecord record;
  History history;
  int64_t saved_step = -1;  // of the newest checkpoint; -1 if `record` has changed since
  std::string saved_hash;
  std::vector<double> save_pauses;  // the seconds for which each save of this job blocked training
  std::unique_ptr<RunLock> lock;
  DataFiles data_files;
  DataFiles validation_files;
};

// A data file was written to during the run, but now has its old bytes. Steps may have read others
// in between, so they were not saved. A new session can go on from the newest checkpoint.
class DataTouched : public SharedError {
 public:
  using SharedError::SharedError;
};

struct Outcome {
  ExitCode code = ExitCode::finished;
  std::string reason;  // why the run stopped before its end; empty if it finished
};

class Saver;

// The loop around the step: monitoring, spot checks, validation, checkpoints and stopping.
class Trainer {
 public:
  // The device must hold the run's state. `validation` may be null. Not collective.
  Trainer(const RankContext& context, const TrainingPlan& plan, const Dataset* validation,
          const LoopOptions& options, RunState& run, Observer& observer);
  ~Trainer();

  // These three are collective. Session describes them.
  Outcome train(const Deadline& deadline);
  StepReport step();
  void save();

  GrainRunner& runner() { return stepper_.runner(); }

 private:
  struct Agreement;

  // What the monitor needs from every rank in a step.
  struct Monitoring {
    StatsScope stats;
    bool measures_update;
  };

  Outcome loop(const Deadline& deadline);
  Monitoring wanted_monitoring() const;
  StepReport run_step(Monitoring monitoring, bool spot_checks);
  StepReport run_step_or_save(Monitoring monitoring);
  void start_save();
  bool validation_is_due() const;
  bool validate(const Deadline& deadline);
  void record_validation(const Evaluation& result);
  bool is_out_of_time(const Deadline& deadline);
  Agreement agree(const Deadline& deadline);
  std::optional<Outcome> reason_to_stop(const Agreement& agreed, bool validated) const;
  void save_or_verify(const Agreement& agreed);
  void check_data();

  World& world_;
  Device& device_;
  const TrainingPlan& plan_;
  const LoopOptions& options_;
  RunState& run_;
  RunRecord& record_;
  Observer& observer_;
  const int64_t first_step_;
  Stepper stepper_;
  SpotChecker spot_checker_;
  std::optional<StepConstants> last_constants_;
  std::optional<Evaluator> validator_;
  PlanLedger plan_ledger_;
  std::unique_ptr<Saver> saver_;
  std::optional<Monitor> monitor_;  // on rank 0
  double step_seconds_ = 0;
  bool out_of_time_ = false;
  Stopwatch since_data_check_;
  double data_check_seconds_ = 0;
};

}  // namespace lockstep
