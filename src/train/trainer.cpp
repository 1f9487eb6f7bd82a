// Whatever only one rank can know, such as a signal, a clock or a failed write, takes effect only
// after all ranks have agreed on it at a step boundary.

#include "lockstep/train/trainer.hpp"

#include <algorithm>
#include <cmath>

#include "lockstep/monitor/slow_ranks.hpp"
#include "train/saver.hpp"

namespace lockstep {
namespace {

bool is_multiple(int64_t step, int64_t every) {
  return every > 0 && step % every == 0;
}

}  // namespace

// Each field is the maximum over the ranks.
struct Trainer::Agreement {
  int signal;
  bool save_failed;
  bool out_of_time;
  bool save_is_due;
  bool data_check_is_due;
  bool has_new_plans;
  Monitoring monitoring;  // of the next step
};

Trainer::Trainer(const RankContext& context, const TrainingPlan& plan, const Dataset* validation,
                 const LoopOptions& options, RunState& run, Observer& observer)
    : world_(context.world),
      device_(context.device),
      plan_(plan),
      options_(options),
      run_(run),
      record_(run.record),
      observer_(observer),
      first_step_(run.record.step),
      stepper_(context, plan, observer, run.record.loss_scale, run.record.parameters),
      spot_checker_(context, plan, stepper_.runner(), options.known_answers),
      plan_ledger_(context, run.record, observer),
      saver_(std::make_unique<Saver>(context, plan.model, run, options.saves_from_snapshot)) {
  if (validation != nullptr) {
    validator_.emplace(context, plan.model, *validation, Measures{record_.validation.metrics});
  }
  if (world_.is_root() && options.monitor.every > 0) {
    monitor_.emplace(options.monitor, context.device, plan, record_.alerts);
  } else {
    record_.alerts = {};  // they would be stale when a later job turns the monitor on again
  }
}

Trainer::~Trainer() = default;

Outcome Trainer::train(const Deadline& deadline) {
  try {
    return loop(deadline);
  } catch (const FaultyHardware&) {
    try {
      saver_->wait();  // that save passed its own check
    } catch (const SharedError& save_error) {
      observer_.warn(save_error.what());
    }
    // Other samples or weights on a rank would be the cause to report.
    check_data();
    saver_->verify();
    throw;
  }
}

Outcome Trainer::loop(const Deadline& deadline) {
  StragglerDetector slow_ranks(world_, observer_);
  while (true) {
    const bool validates = validation_is_due();
    const bool validated = !validates || validate(deadline);
    const Agreement agreed = agree(deadline);
    // A run that was already finished keeps its record, whatever this machine would choose.
    if (agreed.has_new_plans && (first_step_ < record_.step || !record_.is_finished())) {
      plan_ledger_.share();
    }
    if (agreed.save_failed) {
      saver_->wait();  // throws the failure on every rank
    }
    if (const std::optional<Outcome> outcome = reason_to_stop(agreed, validated)) {
      save();
      return *outcome;
    }
    if (record_.step > first_step_ || (validates && record_.best_step == record_.step)) {
      save_or_verify(agreed);
    }
    if (agreed.data_check_is_due) {
      check_data();
    }
    const int64_t grains = own_grains(world_, plan_.batches, record_.step).count;
    slow_ranks.add(run_step_or_save(agreed.monitoring).seconds, grains);
  }
}

StepReport Trainer::step() {
  const Monitoring own = wanted_monitoring();
  uint32_t flags[] = {static_cast<uint32_t>(own.stats), own.measures_update};
  if (options_.monitor.every > 0) {
    world_.max(flags);
  }
  return run_step({static_cast<StatsScope>(flags[0]), flags[1] != 0}, false);
}

void Trainer::save() {
  if (run_.saved_step != record_.step) {
    start_save();
  }
  saver_->wait();
}

// With a spot check before every save, no checkpoint is ever newer than a rank's last clean check.
void Trainer::start_save() {
  check_data();
  if (options_.spot_check_every > 0 && last_constants_) {
    spot_checker_.check(*last_constants_, record_.step);
  }
  saver_->start_save();
}

// Only rank 0 has a monitor, so the ranks must agree on this before the step.
Trainer::Monitoring Trainer::wanted_monitoring() const {
  const int64_t step = record_.step + 1;
  return monitor_ ? Monitoring{monitor_->stats(step), monitor_->measures_update(step)}
                  : Monitoring{StatsScope::off, false};
}

StepReport Trainer::run_step(Monitoring monitoring, bool spot_checks) {
  const bool helps_monitor =
      !monitor_ && monitoring.measures_update && device_.layout().is_sharded();
  if (monitor_) {
    monitor_->before(record_.step + 1);
  } else if (helps_monitor) {
    device_.mark_parameters();
  }
  StepReport report =
      stepper_.run(record_.step, monitoring.stats, [&](const StepConstants& constants) {
        last_constants_ = constants;
        if (spot_checks) {
          spot_checker_.check(constants, record_.step);
        }
      });
  if (monitor_) {
    monitor_->after(report);
  } else if (helps_monitor) {
    device_.measure_parameters({});
  }
  record_.step = report.step;
  record_.loss_scale = stepper_.loss_scale();
  record_.parameters = stepper_.parameters();
  // A decaying maximum: the first steps also compile, which says nothing about later ones.
  step_seconds_ = std::max(report.seconds.total(), step_seconds_ / 2);
  if (world_.is_root()) {
    run_.history.steps.push_back({report.loss, report.lr, report.gradient_norm});
  }
  observer_.stepped(report);
  return report;
}

// A step that diverges changes no state, so the last good state can still be saved.
StepReport Trainer::run_step_or_save(Monitoring monitoring) {
  const int64_t every = options_.spot_check_every;
  try {
    return run_step(monitoring,
                    every > 0 && (record_.step == first_step_ || record_.step % every == 0));
  } catch (const SharedError& error) {
    if (error.code() == ExitCode::diverged) {
      check_data();  // changed data would be the cause to report
      try {
        save();
        observer_.note(fmt::format("saved the state before that step as {}",
                                   run_.folder.checkpoint_path(record_.step)));
      } catch (const FaultyHardware&) {
        throw;  // the likelier cause
      } catch (const SharedError& save_error) {
        observer_.warn(save_error.what());
      }
    }
    throw;
  }
}

bool Trainer::validation_is_due() const {
  const int64_t step = record_.step;
  return validator_ && step > 0 && record_.validated_step != step &&
         (is_multiple(step, record_.validation.every) || step == record_.total_steps);
}

// Returns false if a stop interrupted the validation. The next job then repeats it.
bool Trainer::validate(const Deadline& deadline) {
  const auto swap_average = [&] {
    if (plan_.recipe.optimizer.averages_weights()) {
      device_.swap_average();
    }
  };
  swap_average();
  std::optional<Evaluation> result =
      validator_->run([&] { return stop_signal() != 0 || is_out_of_time(deadline); });
  swap_average();
  if (!result) {
    return false;
  }
  result->step = record_.step;
  record_validation(*result);
  run_.saved_step = -1;
  observer_.validated(*result);
  return true;
}

void Trainer::record_validation(const Evaluation& result) {
  const ValidationRules& rules = record_.validation;
  const auto step = static_cast<double>(result.step);
  record_.validated_step = result.step;
  run_.history.validations.push_back(
      {step, result.loss, result.accuracy.value_or(NAN), static_cast<double>(result.samples)});
  for (const Metric& metric : result.metrics) {
    if (metric.values.size() == 1) {
      run_.history.metrics[metric.name].push_back({step, metric.values[0]});
    }
  }
  const double value = result.scalar(rules.best_by);
  if (!std::isfinite(value) || !std::isfinite(result.loss)) {
    return;
  }
  if (record_.best_step < 0) {
    record_.improved_step = -1;
  }
  if (record_.best_step < 0 || rules.beats(value, record_.best_value)) {
    record_.best_step = result.step;
    record_.best_loss = result.loss;
    record_.best_value = value;
  }
  if (is_multiple(result.step, rules.every) &&
      (record_.improved_step < 0 || rules.beats(value, record_.improved_value))) {
    record_.improved_step = result.step;
    record_.improved_value = value;
  }
}

// Never before a job's first step, or a limit that is too short would requeue the job for ever.
bool Trainer::is_out_of_time(const Deadline& deadline) {
  out_of_time_ = out_of_time_ || (record_.step > first_step_ &&
                                  deadline.is_near(step_seconds_, saver_->expected_seconds()));
  return out_of_time_;
}

Trainer::Agreement Trainer::agree(const Deadline& deadline) {
  world_.heartbeat();
  const double interval = options_.checkpoint_seconds;
  // A million files take a while to check, so the checks get at most 1% of the time.
  const double data_interval = std::max(5.0, 100 * data_check_seconds_);
  const Monitoring monitoring = wanted_monitoring();
  uint32_t flags[] = {static_cast<uint32_t>(stop_signal()),
                      saver_->has_failed(),
                      is_out_of_time(deadline),
                      interval > 0 && saver_->seconds_since_save() >= interval,
                      since_data_check_.seconds() >= data_interval,
                      plan_ledger_.has_news(),
                      static_cast<uint32_t>(monitoring.stats),
                      monitoring.measures_update};
  world_.max(flags);
  return {.signal = static_cast<int>(flags[0]),
          .save_failed = flags[1] != 0,
          .out_of_time = flags[2] != 0,
          .save_is_due = flags[3] != 0,
          .data_check_is_due = flags[4] != 0,
          .has_new_plans = flags[5] != 0,
          .monitoring = {static_cast<StatsScope>(flags[6]), flags[7] != 0}};
}

std::optional<Outcome> Trainer::reason_to_stop(const Agreement& agreed, bool validated) const {
  if (validated && record_.is_finished()) {
    return Outcome{};
  }
  if (validated && options_.stop_at_step >= 0 && record_.step >= options_.stop_at_step) {
    return Outcome{ExitCode::finished, "--stop-at-step"};
  }
  if (agreed.signal != 0) {
    return Outcome{ExitCode::requeue, "signal " + signal_name(agreed.signal)};
  }
  if (agreed.out_of_time) {
    return Outcome{ExitCode::requeue, "the time limit"};
  }
  return std::nullopt;
}

void Trainer::save_or_verify(const Agreement& agreed) {
  const int64_t step = record_.step;
  const bool wanted = agreed.save_is_due || is_multiple(step, options_.checkpoint_steps) ||
                      record_.best_step == step;
  // While the forward pass keeps overflowing, new checkpoints would evict the good ones. Those
  // steps are skipped, so not saving them loses nothing.
  if (wanted && run_.saved_step != step && !record_.loss_scale.weights_are_suspect()) {
    start_save();
  } else if (is_multiple(step, options_.verify_every)) {
    saver_->verify();
  }
}

// Throws on every rank unless all steps and validations so far have read the hashed bytes.
void Trainer::check_data() {
  since_data_check_.lap();
  for (const DataFiles* files : {&run_.data_files, &run_.validation_files}) {
    const std::string touched = files->touched_file(world_);
    if (touched.empty()) {
      continue;
    }
    saver_->wait();  // that save passed its own check
    DataFiles now(world_, files->paths());
    now.hash(world_, files->digest());
    world_.together([&] {
      if (const std::string change = now.difference_from(files->digest()); !change.empty()) {
        fail(
            "the data changed during the run: there are {}. No step that may have read them was "
            "saved. Put the data back and run the same command again, or add --accept-changes",
            change);
      }
    });
    throw DataTouched(ExitCode::requeue,
                      fmt::format("{} was touched during the run. Its bytes are as before, but may "
                                  "not have been throughout, so the steps since the last "
                                  "checkpoint must be repeated",
                                  touched));
  }
  data_check_seconds_ = since_data_check_.lap();
}

}  // namespace lockstep
