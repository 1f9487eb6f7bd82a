#include "lockstep/config/batches.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"

namespace lockstep {

int64_t whole_part(double count) {
  return static_cast<int64_t>(std::min(count * (1 + 1e-15), 1e18));
}

Batches::Batches(const Recipe& recipe, int64_t samples)
    : samples_(samples),
      batch_(recipe.batch),
      grain_(recipe.grain),
      steps_per_epoch_(recipe.drop_last ? samples / batch_ : ceil_div(samples, batch_)),
      total_steps_(recipe.steps) {
  if (steps_per_epoch_ == 0) {
    refuse("--drop-last leaves no step: the batch is {} and the data has {} samples", batch_,
           samples);
  }
  if (total_steps_ < 0) {
    const double steps = recipe.epochs * static_cast<double>(steps_per_epoch_);
    total_steps_ = std::max<int64_t>(whole_part(steps), 1);
  }
}

Batches Batches::one_pass(int64_t samples, int64_t grain) {
  return {{.batch = samples, .grain = grain, .steps = 1}, samples};
}

int64_t Batches::samples_in(int64_t step) const {
  return std::min(batch_, samples_ - step % steps_per_epoch_ * batch_);
}

int64_t Batches::grains_in(int64_t step) const {
  return ceil_div(samples_in(step), grain_);
}

GrainSpan Batches::span(int64_t step, int64_t grain_index) const {
  const int64_t position = grain_index * grain_;
  return {.step = step,
          .epoch = step / steps_per_epoch_,
          .first = step % steps_per_epoch_ * batch_ + position,
          .position = position,
          .samples = std::min(grain_, samples_in(step) - position)};
}

}  // namespace lockstep
