#pragma once

#include <cstdint>
#include <vector>

#include "lockstep/config/batches.hpp"

namespace lockstep {

// The learning rate as a pure function of the step. Epochs are converted to steps with the global
// batch size, so the number of ranks has no effect.
class LearningRate {
 public:
  LearningRate(const LrRecipe& recipe, const Batches& batches);

  // For the update that follows `step` finished ones.
  double at(int64_t step) const;

  double scale() const { return scale_; }  // from batch / --lr-base-batch
  double base() const { return recipe_.lr * scale_; }
  int64_t decay_steps() const { return decay_steps_; }
  int64_t warmup_steps() const { return warmup_steps_; }
  const std::vector<int64_t>& change_steps() const { return change_steps_; }
  // Where cosine, linear and wsd begin to fall towards the run's end; INT64_MAX for the others. The
  // rates up to this step's do not depend on the run's length.
  int64_t descent_start() const { return descent_start_; }

 private:
  double after_warmup(int64_t step) const;

  LrRecipe recipe_;
  double scale_ = 1;
  int64_t decay_steps_ = 1;
  int64_t warmup_steps_ = 0;
  int64_t total_steps_ = 0;
  int64_t descent_start_ = INT64_MAX;
  std::vector<int64_t> change_steps_;
};

}  // namespace lockstep
