// The loop around the step: validation, checkpoints and stopping. Whatever one rank alone can know,
// such as a signal, a clock or a failed write, is agreed by all at a step boundary before it
// counts.

#include "lockstep/train/trainer.hpp"

#include <algorithm>
#include <cmath>

#include "lockstep/monitor/monitor.hpp"
#include "lockstep/monitor/slow_ranks.hpp"
#include "train/saver.hpp"

namespace lockstep {
namespace {

struct Agreement {
  int signal;
  bool out_of_time;
  bool save_is_due;
  bool save_failed;
  bool some_rank_hashes;
  StatsScope stats;  // of the next step
};

bool falls_on(int64_t step, int64_t every) {
  return every > 0 && step % every == 0;
}

class Trainer {
 public:
  Trainer(const Training& training, RunState& run)
      : training_(training),
        operation_(training.operation),
        world_(training.context.world),
        run_(run),
        record_(run.record),
        first_step_(run.record.step),
        saver_(training, run),
        slow_ranks_(world_, training.observer) {
    training.stepper.resume_with(record_.loss_scale);
    if (world_.is_root() && operation_.monitor.every > 0) {
      monitor_.emplace(operation_.monitor, training.context.device, training.job, record_.alerts);
    } else {
      record_.alerts = {};  // it would be stale when a later job turns the monitor on again
    }
  }

  Outcome train() {
    while (true) {
      const bool validated = !validation_is_due() || validate();
      const Agreement agreed = agree();
      if (agreed.save_failed) {
        saver_.settle();
      } else if (!agreed.some_rank_hashes) {
        saver_.proceed();
      }
      if (const std::optional<Outcome> outcome = reason_to_stop(agreed, validated)) {
        save_and_settle();
        return *outcome;
      }
      if (record_.step > first_step_ || record_.best_step == record_.step) {
        save_or_verify(agreed);
      }
      step(agreed.stats);
    }
  }

 private:
  void step(StatsScope stats) {
    if (monitor_) {
      monitor_->before(record_.step + 1);
    }
    StepReport report;
    try {
      report = training_.stepper.run(record_.step, stats);
    } catch (const SharedError& error) {
      if (error.code() == ExitCode::diverged) {
        keep_last_good_state();
      }
      throw;
    }
    slow_ranks_.add(report.seconds, own_grains(world_, training_.job.batches, record_.step).count);
    if (monitor_) {
      monitor_->after(report);
    }
    record_.step = report.step;
    record_.loss_scale = training_.stepper.loss_scale();
    // The slowest of late: the first steps also compile, which says nothing about the next.
    step_seconds_ = std::max(report.seconds.total(), step_seconds_ / 2);
    if (world_.is_root()) {
      run_.history.steps.push_back({report.loss, report.lr, report.gradient_norm});
    }
    training_.observer.stepped(report);
  }

  bool validation_is_due() const {
    const int64_t every = operation_.validate_every > 0 ? operation_.validate_every
                                                        : training_.job.batches.steps_per_epoch();
    const int64_t step = record_.step;
    return training_.validation != nullptr && step > 0 && record_.validated_step != step &&
           (falls_on(step, every) || step == record_.total_steps);
  }

  // A stop does not wait for a long validation: that returns false, and the next job does it.
  bool validate() {
    std::optional<Evaluation> result =
        training_.validation->run([&] { return stop_signal() != 0 || is_out_of_time(); });
    if (!result) {
      return false;
    }
    result->step = record_.step;
    record_.validated_step = record_.step;
    if (std::isfinite(result->loss) &&
        (record_.best_step < 0 || result->loss < record_.best_loss)) {
      record_.best_step = record_.step;
      record_.best_loss = result->loss;
    }
    run_.history.validations.push_back({static_cast<double>(record_.step), result->loss,
                                        result->accuracy.value_or(NAN),
                                        static_cast<double>(result->samples)});
    run_.saved_step = -1;
    training_.observer.validated(*result);
    return true;
  }

  // Never before a job's first step, or a limit that is too short would requeue it for ever.
  bool is_out_of_time() {
    out_of_time_ =
        out_of_time_ || (record_.step > first_step_ &&
                         training_.deadline.is_near(step_seconds_, saver_.expected_seconds()));
    return out_of_time_;
  }

  Agreement agree() {
    world_.heartbeat();
    const double interval = operation_.checkpoint_seconds;
    const StatsScope stats = monitor_ ? monitor_->stats(record_.step + 1) : StatsScope::off;
    uint32_t flags[] = {static_cast<uint32_t>(stop_signal()),
                        saver_.has_failed(),
                        is_out_of_time(),
                        interval > 0 && saver_.seconds_since_save() >= interval,
                        saver_.is_hashing(),
                        static_cast<uint32_t>(stats)};
    world_.max(flags);
    return {.signal = static_cast<int>(flags[0]),
            .out_of_time = flags[2] != 0,
            .save_is_due = flags[3] != 0,
            .save_failed = flags[1] != 0,
            .some_rank_hashes = flags[4] != 0,
            .stats = static_cast<StatsScope>(flags[5])};
  }

  std::optional<Outcome> reason_to_stop(const Agreement& agreed, bool validated) const {
    if (validated && record_.step >= record_.total_steps) {
      return Outcome{};
    }
    if (validated && operation_.stop_at_step >= 0 && record_.step >= operation_.stop_at_step) {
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

  void save_or_verify(const Agreement& agreed) {
    const int64_t step = record_.step;
    const bool wanted = agreed.save_is_due || falls_on(step, operation_.checkpoint_steps) ||
                        record_.best_step == step;
    // Suspect weights would push the good checkpoints out, and skipped steps leave nothing to lose.
    if (wanted && run_.saved_step != step && !record_.loss_scale.weights_are_suspect()) {
      saver_.save();
    } else if (falls_on(step, operation_.verify_every)) {
      saver_.verify();
    }
  }

  void save_and_settle() {
    if (run_.saved_step != record_.step) {
      saver_.save();
    }
    saver_.settle();
  }

  void keep_last_good_state() {
    try {
      save_and_settle();
      training_.observer.note(fmt::format("saved the state before that step as {}",
                                          run_.folder.checkpoint_path(record_.step)));
    } catch (const SharedError& error) {
      training_.observer.warn(error.what());
    }
  }

  const Training& training_;
  const LoopOptions& operation_;
  World& world_;
  RunState& run_;
  RunRecord& record_;
  const int64_t first_step_;
  Saver saver_;
  SlowRankWatch slow_ranks_;
  std::optional<Monitor> monitor_;
  double step_seconds_ = 0;
  bool out_of_time_ = false;
};

}  // namespace

Outcome train(const Training& training, RunState& run) {
  return Trainer(training, run).train();
}

}  // namespace lockstep
