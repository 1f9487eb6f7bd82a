// Chooses each tensor's quantum before a pass. A stored magnitude is that of the gradient of a
// grain's summed loss, so it depends on neither the size of the batch nor fp16's loss scale. Times
// the loss seed, it is the size of what the kernels add.

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "lockstep/train/step.hpp"

namespace lockstep {
namespace {

// First weights are special. Behind a layer that starts at zero, gradients are zero until an update
// has moved that layer; and a norm's weight before another norm has almost none until its bias
// moves.
constexpr int64_t probed_updates = 3;

bool lacks_magnitude(const ParameterState& parameter) {
  return parameter.magnitude == 0;
}

bool needs_probe(const std::vector<ParameterState>& parameters) {
  const auto is_new = [](const ParameterState& parameter) {
    return parameter.updates < probed_updates + (lacks_magnitude(parameter) ? 1 : 0);
  };
  return std::ranges::any_of(parameters, is_new) ||
         std::ranges::all_of(parameters, lacks_magnitude);
}

// The gradient of a cross-entropy is p - 1 for the right class, and p is rounded to 24 bits. So in
// a batch that is classified this well, fp32 itself has left the gradient under 8 correct bits.
bool is_learned(const Recipe& recipe, const StepSums& sums) {
  return recipe.model.loss == Loss::cross_entropy && std::abs(sums.totals[loss_total]) < 0x1p-16;
}

// What each quantum has to suit: the tensor's largest gradient. A learned batch is no reason for a
// finer quantum, which the next hard batch would overflow.
std::vector<double> gradient_sizes(const Recipe& recipe, const StepSums& sums,
                                   const std::vector<double>& magnitudes, double seed) {
  std::vector<double> sizes(sums.largest.begin(), sums.largest.end());
  if (is_learned(recipe, sums)) {
    for (size_t i = 0; i < sizes.size(); ++i) {
      sizes[i] = std::max(sizes[i], magnitudes[i] * seed);
    }
  }
  return sizes;
}

}  // namespace

void Stepper::choose_quanta(Pass& pass, TimeSplit& seconds) {
  const double seed = pass.constants.loss_seed;
  // A --gradient-factor that changes in this step outdates the magnitudes.
  const bool is_outdated = std::ranges::count(plan_.recipe.gradient_factors, pass.constants.step,
                                              &GroupFactor::from) > 0;
  const bool probes = is_outdated || needs_probe(parameters_);
  const std::vector<float> probed =
      probes ? probe(pass.constants, seconds) : std::vector<float>(parameters_.size());
  // One grain says little about the others, so a fifth of the bits go to further headroom.
  const double margin =
      probes ? std::ldexp(1.0, static_cast<int>(plan_.recipe.quantum_bits / 5)) : 1;
  double fallback = 0;  // for a tensor whose gradient has always been zero
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const double stored = is_outdated ? 0 : parameters_[i].magnitude;
    pass.magnitudes.push_back(std::isfinite(probed[i]) ? std::max(stored, probed[i] / seed)
                                                       : stored);
    fallback = std::max(fallback, pass.magnitudes.back());
  }
  fallback = fallback > 0 ? fallback : 1;
  for (const double magnitude : pass.magnitudes) {
    pass.constants.quantum_by_parameter.push_back(
        quantum_rule_.quantum_for((magnitude > 0 ? magnitude : fallback) * seed * margin));
  }
}

// Runs the step's first grain alone, and returns each tensor's largest gradient. The next begin()
// clears all that it has summed. Collective.
std::vector<float> Stepper::probe(StepConstants constants, TimeSplit& seconds) {
  std::optional<GrainSpan> span;
  if (context_.world.is_root()) {
    span = plan_.batches.span(constants.step, 0);
  }
  runner_.read_ahead([span]() mutable { return std::exchange(span, std::nullopt); });
  prefetched_step_ = -1;

  constants.stats = StatsScope::off;
  constants.grains_per_rank = grains_per_rank(1);
  context_.device.begin(constants);
  run_grains(span ? 1 : 0, nullptr);
  const StepSums sums = context_.device.finish();
  seconds.data_wait += runner_.take_data_wait();
  seconds.communication += sums.communication_seconds;
  return sums.largest;
}

// Returns whether some gradient has left the range of its quantum. The pass must then be repeated,
// and has quanta that fit.
bool Stepper::refit_quanta(Pass& pass) const {
  const auto is_finite = [](float value) { return std::isfinite(value); };
  if (pass.sums.totals[not_finite_total] > 0 ||
      !std::ranges::all_of(pass.sums.largest, is_finite)) {
    return false;
  }
  const std::vector<double> sizes =
      gradient_sizes(plan_.recipe, pass.sums, pass.magnitudes, pass.constants.loss_seed);
  bool has_changed = false;
  for (size_t i = 0; i < sizes.size(); ++i) {
    double& quantum = pass.constants.quantum_by_parameter[i];
    if (!quantum_rule_.fits(sizes[i], quantum)) {
      quantum = quantum_rule_.quantum_for(sizes[i]);
      has_changed = true;
    }
  }
  return has_changed;
}

void Stepper::track_magnitudes(const Pass& pass) {
  const double seed = pass.constants.loss_seed;
  const std::vector<double> sizes = gradient_sizes(plan_.recipe, pass.sums, pass.magnitudes, seed);
  for (size_t i = 0; i < parameters_.size(); ++i) {
    parameters_[i].magnitude = quantum_rule_.next_magnitude(pass.magnitudes[i], sizes[i] / seed);
  }
}

}  // namespace lockstep
