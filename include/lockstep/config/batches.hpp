#pragma once

#include <cstdint>

#include "lockstep/config/recipe.hpp"
#include "lockstep/core/grain.hpp"

namespace lockstep {

// How a recipe divides its samples into steps and grains. It is independent of the layout.
class Batches {
 public:
  Batches(const Recipe& recipe, int64_t samples);

  // Every sample once, as a single step.
  static Batches one_pass(int64_t samples, int64_t grain);

  int64_t samples() const { return samples_; }
  int64_t batch() const { return batch_; }
  int64_t grain() const { return grain_; }
  int64_t steps_per_epoch() const { return steps_per_epoch_; }
  int64_t total_steps() const { return total_steps_; }

  // `step` counts from 0. Only an epoch's last step can be short.
  int64_t samples_in(int64_t step) const;
  int64_t grains_in(int64_t step) const;
  GrainSpan span(int64_t step, int64_t grain_index) const;

 private:
  int64_t samples_;
  int64_t batch_;
  int64_t grain_;
  int64_t steps_per_epoch_;
  int64_t total_steps_;
};

// Rounds down a count that was computed from decimal options: 2.3 * 10 gives 23, not 22.
int64_t whole_part(double count);

}  // namespace lockstep
