// The two ways in which a step's sum can be NaN or infinite: an fp16 overflow, and a real
// divergence. Neither changes a weight.

#include <algorithm>
#include <bit>
#include <cmath>

#include "lockstep/core/error.hpp"
#include "lockstep/monitor/monitor.hpp"
#include "lockstep/train/step.hpp"

namespace lockstep {
namespace {

// The 1st, 2nd, 4th, 8th and so on, so that a run with many keeps a readable log.
bool should_warn(int64_t occurrence) {
  return std::has_single_bit(static_cast<uint64_t>(occurrence));
}

std::string divergence_advice(const LossScale& overflowed) {
  if (overflowed.scale == 0) {
    return "Lower --lr, or add a warm-up or --clip-norm";
  }
  if (overflowed.weights_are_suspect()) {
    return fmt::format(
        "The forward pass has overflowed {} times in a row. Use --precision bf16, or go back to an "
        "earlier checkpoint with --init-from and a lower --lr",
        overflowed.failed_forwards);
  }
  return fmt::format(
      "The loss scale has fallen to {:.3g} without helping. {}, or use --precision bf16",
      overflowed.scale * 2,
      overflowed.failed_forwards > 0 ? "Rescale or remove such samples" : "Lower --lr");
}

}  // namespace

// Names the part of the sums that is NaN or infinite, or returns "".
std::string Stepper::find_non_finite(const StepSums& sums) const {
  if (sums.totals[not_finite_total] > 0) {
    return "the loss or a batch-norm statistic";
  }
  // The backward pass runs last to first, so the last bad gradient is the nearest to the cause.
  const auto bad = std::find_if(sums.largest.rbegin(), sums.largest.rend(),
                                [](float largest) { return !std::isfinite(largest); });
  if (bad != sums.largest.rend()) {
    return "the gradient of " + plan_.model.spec().parameters[sums.largest.rend() - bad - 1].name;
  }
  return std::isfinite(sums.gradient_norm) ? "" : "the averaged gradient";
}

void Stepper::skip_or_throw(const Pass& pass, const std::string& non_finite) {
  const int64_t step = pass.constants.step + 1;
  const bool is_forward = pass.sums.totals[not_finite_total] > 0;
  LossScale next = loss_scale_;
  next.overflowed(is_forward);
  // A run must not count as finished with weights that overflow on every batch.
  const bool is_suspect_end = next.weights_are_suspect() && step == plan_.batches.total_steps();
  const bool can_skip = next.scale >= min_loss_scale && !is_suspect_end;
  // Gradient overflows are routine in fp16, so they are not replayed to find their cause.
  const Fault fault =
      can_skip && !is_forward ? Fault{} : replay_step(context_, plan_, runner_, pass.constants);
  const std::string found = fault.text.empty() ? "" : "\n" + fault.text;
  if (can_skip && !fault.is_in_data) {
    loss_scale_ = next;
    if (is_forward && should_warn(++forward_overflows_)) {
      observer_.warn(
          fmt::format("step {} is skipped: its forward pass overflowed ({} so far), which no loss "
                      "scale can mend. If this goes on, use --precision bf16{}",
                      step, forward_overflows_, found));
    }
    return;
  }
  const std::string advice =
      fault.is_in_data ? "Mend or remove that sample" : divergence_advice(next);
  throw SharedError(ExitCode::diverged,
                    fmt::format("training diverged in step {}: {} is NaN or infinite.{}{}{}", step,
                                non_finite, found, found.empty() ? " " : "\n", advice));
}

}  // namespace lockstep
