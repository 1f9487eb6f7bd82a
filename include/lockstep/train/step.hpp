#pragma once

#include <set>

#include "lockstep/optim/loss_scale.hpp"
#include "lockstep/report/events.hpp"
#include "lockstep/runtime/grain_runner.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

// Makes the updates of a job on a device that holds its model.
class Stepper {
 public:
  Stepper(const RankContext& context, const TrainingPlan& job, Observer& observer);

  // The step that follows `step` finished ones. Collective, and `taps` is the same on every rank.
  // If the model diverges it throws on every rank, and no state has changed.
  StepReport run(int64_t step, StatsScope stats = StatsScope::off);

  // With the model's state, all that one step leaves to the next.
  const LossScale& loss_scale() const { return loss_scale_; }
  void resume_with(const LossScale& stored);

  GrainRunner& runner() { return runner_; }

 private:
  struct Pass {
    StepConstants constants;
    double unit = 1;  // what the sum holds for a gradient of 1
    StepSums sums;
    GrainOutputs outputs;  // of this rank's grains, if anything asks for them
  };

  Pass plan_pass(int64_t step, StatsScope stats) const;
  void sum_grains(Pass& pass, TimeSplit& seconds);
  void update(const Pass& pass, StepReport& report);
  std::vector<RuleRun> rule_runs(int64_t step, double lr) const;
  bool revision_is_due(int64_t step) const;
  void revise(const Pass& pass);

  // step_checks.cpp
  std::string not_finite_part(const StepSums& sums) const;
  void skip_or_stop(const Pass& pass, const std::string& part);
  bool coarsen_quantum(Pass& pass);
  void warn_of_vanishing(const Pass& pass);

  RankContext context_;
  const TrainingPlan& job_;
  Observer& observer_;
  GrainRunner runner_;
  LossScale loss_scale_;
  std::vector<std::vector<GroupFactor>> lr_factors_;  // by parameter
  int64_t step_being_read_ = -1;
  int64_t steps_redone_ = 0;
  int64_t forward_overflows_ = 0;
  std::set<size_t> vanishing_;  // parameters that have had their warning
};

}  // namespace lockstep
