#include "lockstep/train/batch_counter.hpp"

namespace lockstep {

BatchCounter::BatchCounter(const RankContext& context, const Model& model, Mode mode,
                           const Dataset& data, const Batches& batches)
    : context_(context),
      totals_(model.traits().batch_sums),
      batches_(batches),
      reads_on_(mode == Mode::count_for_training) {
  if (!totals_.empty()) {
    runner_.emplace(context, model, mode, data, batches);
  }
}

void BatchCounter::count(int64_t step, StepConstants& constants) {
  constants.batch_values[0] = static_cast<float>(batches_.samples_in(step));
  if (!runner_) {
    return;
  }
  if (step != prefetched_step_) {
    runner_->read_ahead(
        own_spans(context_.world, batches_, step, reads_on_ ? INT64_MAX : step + 1));
  }
  prefetched_step_ = reads_on_ ? step + 1 : -1;
  context_.device.begin({.step = step, .sums_gradients = false});
  runner_->run(own_grains(context_.world, batches_, step).count);
  const StepSums sums = context_.device.finish();
  for (size_t i = 0; i < totals_.size(); ++i) {
    constants.batch_values[1 + i] = static_cast<float>(sums.totals[totals_[i]]);
  }
}

}  // namespace lockstep
