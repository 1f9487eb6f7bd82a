#include "lockstep/train/evaluate.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace lockstep {
namespace {

Batches evaluation_pass(const Model& model, int64_t samples) {
  const Recipe& recipe = model.recipe();
  return model.traits().batch_outputs.empty()
             ? Batches::one_pass(samples, recipe.grain)
             : Batches({.batch = recipe.batch, .grain = recipe.grain, .epochs = 1}, samples);
}

}  // namespace

Evaluator::Evaluator(const RankContext& context, const Model& model, const Dataset& data,
                     Measures measures)
    : context_(context),
      model_(model),
      measures_(std::move(measures)),
      scoring_(measures_.any() ? model.scoring() : Scoring()),
      pass_(evaluation_pass(model, data.info().samples)),
      counter_(context, model, Mode::count_for_evaluation, data, pass_) {
  check_measures(measures_, scoring_, data.info());
  if (model.traits().batch_outputs.empty()) {
    runner_.emplace(context, model, measures_.any() ? Mode::score : Mode::evaluate, data, pass_);
  } else {
    batch_loss_.emplace(context, model, data, pass_, false);
  }
}

bool Evaluator::holds_on_any_rank(bool holds) {
  uint32_t flag = holds ? 1 : 0;
  context_.world.max({&flag, 1});
  return flag != 0;
}

bool Evaluator::run_grains(const Interrupted& interrupted, std::optional<Scorer>& scorer) {
  runner_->read_ahead(own_spans(context_.world, pass_, 0, 1));
  int64_t left = own_grains(context_.world, pass_, 0).count;
  while (left > 0 && !(interrupted && interrupted())) {
    const int64_t micro_batch = std::min(left, runner_->grains_in_flight());
    left -= micro_batch;
    GrainOutputs outputs;
    runner_->run(micro_batch, scorer ? &outputs : nullptr);
    for (const std::vector<Tensor>& scored : outputs) {
      scorer->add(scored[0], scored[1]);
    }
  }
  return left == 0;
}

bool Evaluator::run_batches(const Interrupted& interrupted) {
  for (int64_t step = 0; step < pass_.total_steps(); ++step) {
    if (holds_on_any_rank(interrupted && interrupted())) {
      return false;
    }
    batch_loss_->gather(step);
    batch_loss_->add_to_sums();
  }
  return true;
}

std::optional<Evaluation> Evaluator::run(const Interrupted& interrupted) {
  StepConstants constants = {.sums_gradients = false};
  counter_.count(0, constants);
  std::optional<Scorer> scorer;
  if (measures_.any()) {
    scorer.emplace(measures_, scoring_);
  }
  context_.device.begin(constants);
  const bool is_complete = batch_loss_ ? run_batches(interrupted) : run_grains(interrupted, scorer);
  const StepSums sums = context_.device.finish();
  if (holds_on_any_rank(!is_complete)) {
    return std::nullopt;
  }
  model_.check_assertions(sums.totals, "in an evaluation");
  const double targets = sums.totals[targets_total];
  Evaluation evaluation = {.samples = static_cast<int64_t>(targets)};
  const double divisor = sums.totals[model_.traits().divisor_total];
  evaluation.loss = sums.totals[not_finite_total] > 0 ? NAN : sums.totals[loss_total] / divisor;
  evaluation.metrics = model_.metrics(sums.totals);
  if (model_.classifies()) {
    evaluation.accuracy = sums.totals[correct_total] / targets;
  }
  if (scorer) {
    scorer->finish(context_.world, evaluation);
  }
  return evaluation;
}

// A reporter names the same metrics for any totals that count something.
std::vector<std::string> metric_names(const Model& model) {
  std::vector<double> totals(model.spec().reported_totals, 1);
  totals[not_finite_total] = 0;
  Evaluation example = {.metrics = model.metrics(totals)};
  if (model.classifies()) {
    example.accuracy = 1;
  }
  std::vector<std::string> names;
  for (const auto& [name, value] : example.scalars()) {
    names.push_back(name);
  }
  return names;
}

}  // namespace lockstep
