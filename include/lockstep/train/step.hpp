#pragma once

#include "lockstep/optim/loss_scale.hpp"
#include "lockstep/optim/parameter_state.hpp"
#include "lockstep/optim/quantum.hpp"
#include "lockstep/report/events.hpp"
#include "lockstep/runtime/grain_runner.hpp"
#include "lockstep/runtime/training_plan.hpp"
#include "lockstep/train/batch_counter.hpp"
#include "lockstep/train/batch_loss.hpp"
#include "lockstep/train/state_writer.hpp"
#include "lockstep/train/updater.hpp"

namespace lockstep {

// Runs training steps on a device that holds the plan's model.
class Stepper {
 public:
  // `loss_scale` and `parameters` are those of the checkpoint, for a resumed run.
  Stepper(const RankContext& context, const TrainingPlan& plan, Observer& observer,
          const LossScale& loss_scale = {}, const std::vector<ParameterState>& parameters = {});

  // The step that follows `step` finished ones. Collective, and `stats` is the same on every rank.
  // If the model diverges it throws on every rank, and no state has changed.
  // It calls `before_sum`, if there is one, once the step's constants are known.
  using BeforeSum = std::function<void(const StepConstants&)>;
  StepReport run(int64_t step, StatsScope stats = StatsScope::off,
                 const BeforeSum& before_sum = {});

  // The only state, beside the device's, that one step leaves to the next.
  const LossScale& loss_scale() const { return loss_scale_; }
  const std::vector<ParameterState>& parameters() const { return parameters_; }
  GrainRunner& runner() { return runner_; }
  // How many of this job's steps were summed twice, because a gradient jumped out of range.
  int64_t repeated_steps() const { return repeated_steps_; }

 private:
  // A forward and backward pass over the global batch.
  struct Pass {
    StepConstants constants;
    double target_slots = 0;         // the batch's targets, padding included
    double gradient_scale = 1;       // the summed gradient, over the mean gradient of those slots
    std::vector<double> magnitudes;  // by parameter: as stored, or else as probed
    StepSums sums;
    GrainOutputs outputs;  // of this rank's grains, if the monitor or a post-update hook needs them
  };

  int64_t grains_per_rank(int64_t grains) const;
  Pass plan_pass(int64_t step, StatsScope stats) const;
  void differentiate_batch_loss(StepConstants constants, TimeSplit& seconds);
  void run_grains(int64_t grains, GrainOutputs* outputs);
  void sum_gradients(Pass& pass, TimeSplit& seconds);
  void report_loss(const Pass& pass, StepReport& report) const;
  void update(const Pass& pass, StepReport& report);
  bool hook_is_due(int64_t step) const;
  void run_post_update_hook(const Pass& pass);

  // step_checks.cpp
  std::string find_non_finite(const StepSums& sums) const;
  void skip_or_throw(const Pass& pass, const std::string& non_finite);

  // step_quanta.cpp
  void choose_quanta(Pass& pass, TimeSplit& seconds);
  std::vector<float> probe(StepConstants constants, TimeSplit& seconds);
  bool refit_quanta(Pass& pass) const;
  void track_magnitudes(const Pass& pass);

  RankContext context_;
  const TrainingPlan& plan_;
  Observer& observer_;
  GrainRunner runner_;
  BatchCounter counter_;
  std::optional<BatchLoss> batch_loss_;
  StateWriter writer_;
  Updater updater_;
  QuantumRule quantum_rule_;
  LossScale loss_scale_;
  std::vector<ParameterState> parameters_;  // in the order of the spec
  int64_t prefetched_step_ = -1;            // the step whose grains the loader yields next
  int64_t repeated_steps_ = 0;
  int64_t forward_overflows_ = 0;
};

}  // namespace lockstep
