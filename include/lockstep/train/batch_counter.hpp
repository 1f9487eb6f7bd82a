#pragma once

#include <optional>

#include "lockstep/runtime/grain_runner.hpp"

namespace lockstep {

// A mean over the valid targets divides by a count of the whole batch, which no grain knows. So a
// pass that computes only such counts goes first. It reads the grains with a loader of its own.
class BatchCounter {
 public:
  // `batches` must outlive it.
  BatchCounter(const RankContext& context, const Model& model, Mode mode, const Dataset& data,
               const Batches& batches);

  // Sets constants.batch_values. Collective, but for a model without batch sums it costs nothing.
  void count(int64_t step, StepConstants& constants);

 private:
  RankContext context_;
  const std::vector<int64_t>& totals_;
  const Batches& batches_;
  bool reads_on_;  // into the steps that follow
  std::optional<GrainRunner> runner_;
  int64_t prefetched_step_ = -1;
};

}  // namespace lockstep
