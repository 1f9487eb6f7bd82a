// One training step, in the order of this file. A sample's way to the update:
//
//   Batches::span()   puts it into a grain, which the Loader reads ahead with Dataset::read()
//   Device::run()     runs the grain forward and backward, and adds its gradient to an integer sum
//   Device::finish()  adds the sums of all ranks, and converts the total to fp32
//   Device::update()  applies the optimizer: identically on every rank, or each to its shard
//
// Integer addition is associative, so no layout can change the total. Every branch below tests only
// values that were reduced over the ranks, so all ranks take the same branches.

#include "lockstep/train/step.hpp"

#include <algorithm>
#include <cmath>

#include "lockstep/core/error.hpp"
#include "lockstep/core/stopwatch.hpp"
#include "lockstep/monitor/monitor.hpp"

namespace lockstep {
namespace {

// Adam and RMSprop average the gradient's square in fp32. An infinite average would freeze its
// weight for good. `norm` bounds every element of the gradient that the optimizer gets.
void check_square_fits(const OptimizerRecipe& optimizer, double norm, int64_t step) {
  constexpr double max_norm = 1.8e19;  // just below the root of the largest float
  const bool squares =
      optimizer.kind != OptimizerKind::sgd && optimizer.kind != OptimizerKind::lars;
  if (squares && norm > max_norm) {
    throw SharedError(
        ExitCode::diverged,
        fmt::format("training diverged in step {}: the gradient's norm is {:.3g}, and the "
                    "optimizer cannot hold the square of more than {:.2g}. Rescale the data, give "
                    "--clip-norm, or lower --lr if the loss has grown",
                    step, norm, max_norm));
  }
}

}  // namespace

Stepper::Stepper(const RankContext& context, const TrainingPlan& plan, Observer& observer,
                 const LossScale& loss_scale, const std::vector<ParameterState>& parameters)
    : context_(context),
      plan_(plan),
      observer_(observer),
      runner_(context, plan.model, Mode::train, *plan.data, plan.batches),
      counter_(context, plan.model, Mode::count_for_training, *plan.data, plan.batches),
      writer_(context.device, plan),
      updater_(context.device, plan),
      quantum_rule_(plan.recipe.quantum_bits, plan.batches.grains_in(0)),
      loss_scale_(loss_scale) {
  if (plan.recipe.precision == Precision::fp16 && loss_scale.scale == 0) {
    loss_scale_.scale = plan.recipe.loss_scale;
  }
  for (const TensorSpec& parameter : plan.model.spec().parameters) {
    const auto stored = std::ranges::find(parameters, parameter.name, &ParameterState::name);
    parameters_.push_back(stored != parameters.end() ? *stored : ParameterState{parameter.name});
  }
  if (!plan.model.traits().batch_outputs.empty()) {
    batch_loss_.emplace(context, plan.model, *plan.data, plan.batches, true);
  }
}

StepReport Stepper::run(int64_t step, StatsScope stats, const BeforeSum& before_sum) {
  const Stopwatch stopwatch;
  StepReport report = {.step = step + 1,
                       .epoch = step / plan_.batches.steps_per_epoch() + 1,
                       .samples = plan_.batches.samples_in(step),
                       .lr = plan_.lr.at(step),
                       .loss_scale = loss_scale_.scale};

  // 1. Sum the batch's gradients, and again in the rare case that one does not fit its quantum.
  Pass pass = plan_pass(step, stats);
  counter_.count(step, pass.constants);
  if (batch_loss_) {
    differentiate_batch_loss(pass.constants, report.seconds);
  }
  choose_quanta(pass, report.seconds);
  if (before_sum) {
    before_sum(pass.constants);
  }
  sum_gradients(pass, report.seconds);
  if (refit_quanta(pass)) {
    ++repeated_steps_;
    sum_gradients(pass, report.seconds);
  }

  // 2. A NaN or an infinity ends the run, unless it is an fp16 overflow, which skips the update.
  if (const std::string non_finite = find_non_finite(pass.sums); !non_finite.empty()) {
    skip_or_throw(pass, non_finite);
    report.skipped = true;
    report.gradient_norm = NAN;
  }
  plan_.model.check_assertions(pass.sums.totals, fmt::format("in step {}", report.step));
  report_loss(pass, report);

  // 3. Update. Until here, no weight has changed.
  if (!report.skipped) {
    update(pass, report);
  }
  report.seconds.compute = stopwatch.seconds() - report.seconds.total();
  return report;
}

// Rank 0 runs a loss of the whole batch as one more.
int64_t Stepper::grains_per_rank(int64_t grains) const {
  return ceil_div(grains, context_.world.size()) + (batch_loss_ ? 1 : 0);
}

// `slots` counts the batch's targets, padding included. Each loss is weighted by 1 / slots, so the
// sum over all grains is the batch's mean. In fp16 the weight is the loss scale instead.
Stepper::Pass Stepper::plan_pass(int64_t step, StatsScope stats) const {
  const auto slots =
      static_cast<double>(plan_.batches.samples_in(step) * plan_.data->info().targets_per_sample);
  const double scale = loss_scale_.scale > 0 ? loss_scale_.scale * slots : 1;
  return {.constants = {.step = step,
                        .loss_seed = static_cast<float>(scale / slots),
                        .defers_outputs = true,
                        .stats = stats,
                        .grains_per_rank = grains_per_rank(plan_.batches.grains_in(step))},
          .target_slots = slots,
          .gradient_scale = scale};
}

void Stepper::differentiate_batch_loss(StepConstants constants, TimeSplit& seconds) {
  constants.sums_gradients = false;
  constants.defers_outputs = false;
  constants.stats = StatsScope::off;
  context_.device.begin(constants);
  batch_loss_->gather(constants.step);
  batch_loss_->differentiate();
  context_.device.finish();
  seconds.data_wait += batch_loss_->take_data_wait();
}

// A loss of the whole batch goes first, because a rank's last grains release its sums.
void Stepper::run_grains(int64_t grains, GrainOutputs* outputs) {
  if (!batch_loss_) {
    runner_.run(grains, outputs);
    return;
  }
  batch_loss_->add_to_sums();
  runner_.run(grains, outputs, [&](Grain& grain) { batch_loss_->give_gradients(grain); });
}

void Stepper::sum_gradients(Pass& pass, TimeSplit& seconds) {
  const int64_t step = pass.constants.step;
  // The loader reads on across steps. It restarts only for a job's first step or a repeated one.
  if (step != prefetched_step_) {
    runner_.read_ahead(own_spans(context_.world, plan_.batches, step, INT64_MAX));
  }
  prefetched_step_ = step + 1;

  const bool wants_outputs = pass.constants.stats != StatsScope::off || hook_is_due(step);
  pass.outputs.clear();
  context_.device.begin(pass.constants);
  run_grains(own_grains(context_.world, plan_.batches, step).count,
             wants_outputs ? &pass.outputs : nullptr);
  pass.sums = context_.device.finish();

  seconds.data_wait += runner_.take_data_wait();
  seconds.communication += pass.sums.communication_seconds;
}

void Stepper::report_loss(const Pass& pass, StepReport& report) const {
  // Padding has no target, so the mean is over the targets that the grains counted.
  const std::vector<double>& totals = pass.sums.totals;
  report.targets = std::llround(totals[targets_total]);
  report.loss =
      totals[not_finite_total] > 0 ? NAN : totals[loss_total] / plan_.model.loss_divisor(totals);
  report.metrics = plan_.model.metrics(totals);
  if (pass.constants.stats != StatsScope::off) {
    report.activations = pool_activations(context_.world, plan_.model, pass.outputs);
  }
}

void Stepper::update(const Pass& pass, StepReport& report) {
  const OptimizerRecipe& optimizer = plan_.recipe.optimizer;
  const int64_t step = pass.constants.step;
  // Only now is the real targets' number or weight known. One factor turns the sum into their mean
  // gradient and removes the loss scale.
  const double targets = plan_.model.loss_divisor(pass.sums.totals);
  report.gradient_unit = pass.target_slots / targets / pass.gradient_scale;
  report.gradient_norm = pass.sums.gradient_norm * report.gradient_unit;
  // As in torch.nn.utils.clip_grad_norm_.
  const double clipping = optimizer.clip_norm > 0
                              ? std::min(1.0, optimizer.clip_norm / (report.gradient_norm + 1e-6))
                              : 1;
  check_square_fits(optimizer, report.gradient_norm * clipping, report.step);
  writer_.write(step);
  updater_.update(
      {step, report.lr, report.gradient_unit * clipping, step == loss_scale_.skipped_steps},
      parameters_);
  for (ParameterState& parameter : parameters_) {
    ++parameter.updates;
  }
  track_magnitudes(pass);
  if (loss_scale_.scale > 0) {
    loss_scale_.updated(plan_.recipe.loss_scale_window);
  }
  if (hook_is_due(step)) {
    run_post_update_hook(pass);
  }
}

bool Stepper::hook_is_due(int64_t step) const {
  const int64_t every = plan_.model.traits().post_update_hook.every;
  return every > 0 && (step + 1) % every == 0;
}

// Lets the model edit its own state on the host, for example to replace unused codes.
void Stepper::run_post_update_hook(const Pass& pass) {
  const ModelTraits& traits = plan_.model.traits();
  GrainOutputs own;  // without the monitor's statistics, which come first
  for (const std::vector<Tensor>& outputs : pass.outputs) {
    own.emplace_back(outputs.begin() + std::ssize(traits.monitored_layers), outputs.end());
  }
  ModelState state;
  context_.device.store(state);
  traits.post_update_hook.apply(pass.sums.totals, gather_outputs(context_.world, own),
                                plan_.model.spec(), state);
  context_.device.replace(state);
}

}  // namespace lockstep
