// One training step: every rank sums its grains' gradients as integers, the ranks add their sums,
// and each makes the same update. Only summed values are tested, so all come to the same verdicts.

#include "lockstep/train/step.hpp"

#include <algorithm>
#include <cmath>

#include "lockstep/core/stopwatch.hpp"
#include "lockstep/monitor/activations.hpp"

namespace lockstep {

Stepper::Stepper(const RankContext& context, const TrainingPlan& job, Observer& observer)
    : context_(context),
      job_(job),
      observer_(observer),
      runner_(context, job.model, Mode::train, *job.data, job.batches) {
  resume_with({});
  for (const TensorSpec& parameter : job.model.spec().parameters) {
    lr_factors_.push_back(factors_of(parameter.name, job.recipe.lr_factors));
  }
}

void Stepper::resume_with(const LossScale& stored) {
  loss_scale_ = stored;
  if (job_.recipe.precision == Precision::fp16 && stored.scale == 0) {
    loss_scale_.scale = job_.recipe.loss_scale;
  }
}

StepReport Stepper::run(int64_t step, StatsScope stats) {
  const Stopwatch stopwatch;
  StepReport report = {.step = step + 1,
                       .epoch = step / job_.batches.steps_per_epoch() + 1,
                       .samples = job_.batches.samples_in(step),
                       .lr = job_.lr.at(step),
                       .loss_scale = loss_scale_.scale};

  Pass pass = plan_pass(step, stats);
  sum_grains(pass, report.seconds);
  const bool is_redone = not_finite_part(pass.sums).empty() && coarsen_quantum(pass);
  if (is_redone) {
    sum_grains(pass, report.seconds);
  }
  if (const std::string part = not_finite_part(pass.sums); !part.empty()) {
    skip_or_stop(pass, part);
    report.skipped = true;
    report.gradient_norm = NAN;
  } else if (!is_redone) {
    warn_of_vanishing(pass);
  }

  // Padding has no target, so the mean is over the targets that were counted.
  const std::vector<double>& totals = pass.sums.totals;
  report.targets = std::llround(totals[targets_total]);
  report.loss = totals[not_finite_total] > 0
                    ? NAN
                    : totals[loss_total] / std::max(totals[targets_total], 1.0);
  report.metrics = job_.model.metrics(totals);
  if (stats != StatsScope::off) {
    report.activations = pool_activations(context_.world, job_.model, pass.outputs);
  }
  if (!report.skipped) {
    update(pass, report);
  }
  report.seconds.compute = stopwatch.seconds() - report.seconds.total();
  return report;
}

// Each grain adds its share of the mean over the whole batch, however short that batch is. In fp16
// it adds its scaled sum instead, and the quantum grows by as much, which removes the scale.
Stepper::Pass Stepper::plan_pass(int64_t step, StatsScope stats) const {
  const auto slots =
      static_cast<double>(job_.batches.samples_in(step) * job_.data->info().targets_per_sample);
  const bool scales = loss_scale_.scale > 0;
  const double unit = scales ? loss_scale_.scale * slots : 1;
  const double quantum = std::ldexp(unit, -static_cast<int>(job_.recipe.quantum_bits));
  return {{.step = step,
           .loss_seed = static_cast<float>(unit / slots),
           .quantum = quantum,
           .stats = stats},
          unit};
}

void Stepper::sum_grains(Pass& pass, TimeSplit& seconds) {
  const int64_t step = pass.constants.step;
  if (step != step_being_read_) {
    runner_.read_ahead(own_spans(context_.world, job_.batches, step, INT64_MAX));
  }
  step_being_read_ = step + 1;

  const bool wants_outputs = pass.constants.stats != StatsScope::off || revision_is_due(step);
  pass.outputs.clear();
  context_.device.begin(pass.constants);
  runner_.run(own_grains(context_.world, job_.batches, step).count,
              wants_outputs ? &pass.outputs : nullptr);
  pass.sums = context_.device.finish();

  seconds.data_wait += runner_.take_data_wait();
  seconds.communication += pass.sums.communication_seconds;
}

void Stepper::update(const Pass& pass, StepReport& report) {
  const OptimizerRecipe& optimizer = job_.recipe.optimizer;
  const int64_t step = pass.constants.step;
  const auto slots = static_cast<double>(report.samples * job_.data->info().targets_per_sample);
  report.gradient_unit = slots / std::max(pass.sums.totals[targets_total], 1.0) / pass.unit;
  report.gradient_norm = pass.sums.gradient_norm * report.gradient_unit;
  const double clipping = optimizer.clip_norm > 0
                              ? std::min(1.0, optimizer.clip_norm / (report.gradient_norm + 1e-6))
                              : 1;
  context_.device.update({rule_runs(step, report.lr),
                          static_cast<float>(report.gradient_unit * clipping),
                          static_cast<float>(optimizer.weight_decay)});
  if (loss_scale_.scale > 0) {
    loss_scale_.updated(job_.recipe.loss_scale_window);
  }
  if (revision_is_due(step)) {
    revise(pass);
  }
}

// One run for each stretch of parameters with the same factor of the rate.
std::vector<RuleRun> Stepper::rule_runs(int64_t step, double lr) const {
  const int64_t updates = step - loss_scale_.skipped_steps;
  std::vector<RuleRun> runs;
  double last_factor = -1;
  for (size_t i = 0; i < lr_factors_.size(); ++i) {
    const double factor = factor_at(lr_factors_[i], step);
    if (factor != last_factor) {
      const int64_t first = job_.model.spec().parameters[i].offset;
      if (!runs.empty()) {
        runs.back().end = first;
      }
      runs.push_back({update_rule(job_.recipe.optimizer, lr * factor, updates), first});
      last_factor = factor;
    }
  }
  return runs;
}

bool Stepper::revision_is_due(int64_t step) const {
  const int64_t every = job_.model.traits().revision.every;
  return every > 0 && (step + 1) % every == 0;
}

void Stepper::revise(const Pass& pass) {
  const ModelTraits& traits = job_.model.traits();
  GrainOutputs own;
  for (const std::vector<Tensor>& outputs : pass.outputs) {
    own.emplace_back(outputs.begin() + std::ssize(traits.monitored_layers), outputs.end());
  }
  ModelState state;
  context_.device.store(state);
  traits.revision.apply(pass.sums.totals, gather_outputs(context_.world, own), job_.model.spec(),
                        state);
  context_.device.replace(state);
}

}  // namespace lockstep
