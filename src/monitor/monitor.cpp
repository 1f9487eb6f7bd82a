#include "lockstep/monitor/monitor.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "lockstep/core/stopwatch.hpp"

namespace lockstep {

Monitor::Monitor(const MonitorOptions& options, Device& device, const TrainingPlan& plan,
                 AlertMemory& memory)
    : options_(options),
      plan_(plan),
      memory_(memory),
      alerts_(memory, plan.batches.samples_in(0), plan.recipe.model.loss != Loss::mse),
      parameters_(device, plan.model, options.thresholds) {}

// Layers change fastest at the start, so the alerts sample more steps there than are logged.
StatsScope Monitor::stats(int64_t step) const {
  const bool is_early = step <= 8 || std::has_single_bit(static_cast<uint64_t>(step));
  if (step % options_.every != 0 && !is_early && !is_alerting()) {
    return StatsScope::off;
  }
  return options_.whole_maps ? StatsScope::whole : StatsScope::centre;
}

bool Monitor::logs_parameters(int64_t step) const {
  return step % options_.every == 0 || (is_alerting() && step == memory_.raised_step + 1);
}

// A learning rate can be so high that the next loss is already NaN, so the first update is
// measured. So is the second, because a warm-up's first learning rate is 0.
bool Monitor::measures_update(int64_t step) const {
  return step <= 2 || logs_parameters(step);
}

void Monitor::before(int64_t step) {
  const Stopwatch stopwatch;
  if (measures_update(step)) {
    parameters_.snapshot_weights();
  }
  seconds_before_ = stopwatch.seconds();
}

void Monitor::after(StepReport& report) {
  const Stopwatch stopwatch;
  const int64_t step = report.step;
  const bool was_alerting = is_alerting();
  const bool was_due = logs_parameters(step);
  const double update_ratio = measures_update(step) ? parameters_.summarise(report) : NAN;

  // A --gradient-factor changes at this step, so the norm's old range no longer applies.
  if (std::ranges::count(plan_.recipe.gradient_factors, step - 1, &GroupFactor::from) > 0) {
    memory_.gradient_norm = {};
  }
  report.alert = alerts_.check(report, update_ratio);
  if (report.alert && !was_alerting && !report.skipped && report.gradient_norm > 0) {
    report.alert->text += "; the largest gradient is that of " + parameters_.largest_gradient();
  }

  if (!was_due && !report.alert) {
    report.parameters.clear();
  }
  if (!was_due && !report.alert && !was_alerting) {
    report.activations.clear();
  }
  report.seconds.compute += seconds_before_ + stopwatch.seconds();
}

}  // namespace lockstep
