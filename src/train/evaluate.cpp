#include "lockstep/train/evaluate.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep {

Evaluator::Evaluator(const RankContext& context, const Model& model, const Dataset& data,
                     int64_t grain)
    : context_(context),
      model_(model),
      pass_(Batches::one_pass(data.info().samples, grain)),
      runner_(context, model, Mode::evaluate, data, pass_) {}

std::optional<Evaluation> Evaluator::run(const std::function<bool()>& interrupted) {
  runner_.read_ahead(own_spans(context_.world, pass_, 0, 1));
  context_.device.begin({.sums_gradients = false});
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
  const double targets = sums.totals[targets_total];
  Evaluation evaluation = {.samples = static_cast<int64_t>(targets)};
  evaluation.loss = sums.totals[not_finite_total] > 0 ? NAN : sums.totals[loss_total] / targets;
  evaluation.metrics = model_.metrics(sums.totals);
  if (model_.classifies()) {
    evaluation.accuracy = sums.totals[correct_total] / targets;
  }
  return evaluation;
}

void predict(const RankContext& context, const Model& model, const Dataset& data, int64_t grain,
             const std::function<void(const Tensor&)>& sink) {
  // Rounds of a few grains a rank keep the outputs in order and the memory flat. Their size must
  // be the same on every rank, so it cannot depend on a device's free memory.
  constexpr int64_t max_round_bytes = int64_t{1} << 28;
  const int64_t row_bytes = element_count(model.prediction_shape()) * byte_size(DType::f32);
  const int64_t wanted = context.grains_in_flight > 0 ? context.grains_in_flight : 64;
  const int64_t round = grain * std::clamp<int64_t>(max_round_bytes / (grain * row_bytes), 1,
                                                    wanted * context.world.size());
  const Batches rounds({.batch = round, .grain = grain, .epochs = 1}, data.info().samples);
  GrainRunner runner(context, model, Mode::predict, data, rounds);
  runner.read_ahead(own_spans(context.world, rounds, 0, rounds.total_steps()));

  context.device.begin({.sums_gradients = false});
  for (int64_t step = 0; step < rounds.total_steps(); ++step) {
    GrainOutputs own;
    runner.run(own_grains(context.world, rounds, step).count, &own);
    for (const std::vector<Tensor>& outputs : gather_outputs(context.world, own)) {
      if (context.world.is_root()) {
        sink(outputs[0]);
      }
    }
  }
  context.device.finish();
}

}  // namespace lockstep
