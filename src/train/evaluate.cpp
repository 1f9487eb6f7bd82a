#include "lockstep/train/evaluate.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep {

Evaluator::Evaluator(const RankContext& context, const Model& model, const Dataset& data,
                     int64_t grain)
    : context_(context),
      model_(model),
      pass_(Batches::one_pass(data.info().samples, grain)),
      runner_(context, model, Mode::evaluate, data, pass_),
      counter_(context, model, Mode::count_for_evaluation, data, pass_) {}

std::optional<Evaluation> Evaluator::run(const std::function<bool()>& interrupted) {
  StepConstants constants = {.sums_gradients = false};
  counter_.count(0, constants);
  runner_.read_ahead(own_spans(context_.world, pass_, 0, 1));
  context_.device.begin(constants);
  int64_t left = own_grains(context_.world, pass_, 0).count;
  while (left > 0 && !(interrupted && interrupted())) {
    const int64_t micro_batch = std::min(left, runner_.grains_in_flight());
    left -= micro_batch;
    runner_.run(micro_batch);
  }
  const StepSums sums = context_.device.finish();

  uint32_t incomplete = left > 0 ? 1 : 0;
  context_.world.max({&incomplete, 1});
  if (incomplete != 0) {
    return std::nullopt;
  }
  model_.check_assertions(sums.totals, "in an evaluation");
  const double targets = sums.totals[targets_total];
  Evaluation evaluation = {.samples = static_cast<int64_t>(targets)};
  evaluation.loss = sums.totals[not_finite_total] > 0 ? NAN : sums.totals[loss_total] / targets;
  evaluation.metrics = model_.metrics(sums.totals);
  if (model_.classifies()) {
    evaluation.accuracy = sums.totals[correct_total] / targets;
  }
  return evaluation;
}

}  // namespace lockstep
