#include "lockstep/config/learning_rate.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "lockstep/core/elementary.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep {

LearningRate::LearningRate(const LrRecipe& recipe, const Batches& batches)
    : recipe_(recipe), total_steps_(batches.total_steps()), change_steps_(recipe.change_steps) {
  const auto batch = static_cast<double>(batches.batch());
  // An epoch is samples / batch steps here, unrounded, so that rounding does not add up.
  const auto steps_in = [&](double epochs) {
    return whole_part(static_cast<double>(batches.samples()) / batch * epochs);
  };
  decay_steps_ = std::max<int64_t>(steps_in(recipe.epochs_per_decay), 1);
  warmup_steps_ = recipe.warmup_steps >= 0 ? recipe.warmup_steps
                                           : steps_in(std::max(recipe.warmup_epochs, 0.0));
  for (const double epochs : recipe.change_epochs) {
    change_steps_.push_back(steps_in(epochs));
  }
  if (recipe.base_batch > 0 && recipe.scaling != LrScaling::none) {
    const double ratio = batch / static_cast<double>(recipe.base_batch);
    scale_ = recipe.scaling == LrScaling::sqrt ? std::sqrt(ratio) : ratio;
  }
  if (recipe.schedule == LrSchedule::inverse_sqrt && warmup_steps_ == 0) {
    refuse("--lr-schedule inverse-sqrt needs a warm-up of at least one step; set --warmup-steps");
  }
  if (recipe.schedule == LrSchedule::cosine || recipe.schedule == LrSchedule::linear) {
    descent_start_ = warmup_steps_;
  } else if (recipe.schedule == LrSchedule::wsd) {
    const int64_t cooldown = recipe.cooldown_steps >= 0
                                 ? recipe.cooldown_steps
                                 : whole_part(recipe.cooldown * static_cast<double>(total_steps_));
    descent_start_ = std::max(total_steps_ - cooldown, warmup_steps_);
  }
}

double LearningRate::at(int64_t step) const {
  if (step < warmup_steps_) {
    return base() * static_cast<double>(step) / static_cast<double>(warmup_steps_);
  }
  return std::max(after_warmup(step), recipe_.min_lr);
}

double LearningRate::after_warmup(int64_t step) const {
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  switch (recipe_.schedule) {
    case LrSchedule::exponential: {
      const int64_t counted = recipe_.staircase ? step - step % decay_steps_ : step;
      return base() * elementary::pow(recipe_.decay, ratio(counted, decay_steps_));
    }
    case LrSchedule::piecewise: {
      const auto changes = std::ranges::upper_bound(change_steps_, step) - change_steps_.begin();
      if (changes == 0 || recipe_.values.empty()) {
        return base() * elementary::pow(recipe_.decay, static_cast<double>(changes));
      }
      return recipe_.values[changes - 1] * scale_;
    }
    case LrSchedule::cosine:
    case LrSchedule::linear:
    case LrSchedule::wsd: {
      if (step <= descent_start_ && recipe_.schedule != LrSchedule::cosine) {
        return base();
      }
      const int64_t length = std::max<int64_t>(total_steps_ - descent_start_, 1);
      const double done = std::min(ratio(step - descent_start_, length), 1.0);
      const double left = recipe_.schedule == LrSchedule::cosine
                              ? (1 + elementary::cos(std::numbers::pi * done)) / 2
                              : 1 - done;
      return recipe_.min_lr + left * (base() - recipe_.min_lr);
    }
    case LrSchedule::inverse_sqrt:
      break;
  }
  return base() * std::sqrt(ratio(warmup_steps_, step));
}

}  // namespace lockstep
