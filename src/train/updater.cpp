#include "lockstep/train/updater.hpp"

#include <tuple>
#include <utility>

#include "lockstep/optim/muon.hpp"

namespace lockstep {

Updater::Updater(Device& device, const TrainingPlan& plan)
    : device_(device), recipe_(plan.recipe.optimizer), spec_(plan.model.spec()) {
  for (const TensorSpec& parameter : spec_.parameters) {
    lr_factors_.push_back(factors_of(parameter.name, plan.recipe.lr_factors));
  }
  if (recipe_.kind == OptimizerKind::muon) {
    // fp16 has too little range for the iteration.
    const bool is_bf16 = plan.recipe.precision == Precision::bf16;
    Orthogonalization built =
        orthogonalization(spec_, device.layout().own(), is_bf16 ? DType::bf16 : DType::f32);
    directions_ = std::move(built.directions);
    orthogonalization_ = directions_.empty() ? nullptr : device.compile(std::move(built.graph));
  }
}

void Updater::update(const Step& step, const std::vector<ParameterState>& parameters) {
  const auto scale = static_cast<float>(step.gradient_scale);
  if (orthogonalization_) {
    device_.update({.runs = muon_direction_rules(), .gradient_scale = scale, .ends_step = false});
    const Grain no_samples = {{.step = step.step}};
    device_.assign({orthogonalization_.get(), &no_samples}, directions_);
  }
  // As in PyTorch's AveragedModel, the average starts from the first update's weights.
  const double share = !recipe_.averages_weights() ? 0 : step.is_first ? 1 : 1 - recipe_.ema_decay;
  device_.update({.runs = rules(step, parameters),
                  .gradient_scale = scale,
                  .weight_decay = static_cast<float>(recipe_.weight_decay),
                  .average_share = static_cast<float>(share)});
}

std::vector<ParamGroup> Updater::muon_direction_rules() const {
  std::vector<ParamGroup> runs;
  for (const TensorSpec& tensor : spec_.parameters) {
    const bool is_open = !runs.empty() && runs.back().end == INT64_MAX;
    if (tensor.is_muon_matrix && !is_open) {
      runs.push_back({MuonDirection{average_with_decay(recipe_.momentum)}, tensor.offset});
    } else if (!tensor.is_muon_matrix && is_open) {
      runs.back().end = tensor.offset;
    }
  }
  return runs;
}

std::vector<ParamGroup> Updater::rules(const Step& step,
                                       const std::vector<ParameterState>& parameters) const {
  std::vector<ParamGroup> runs;
  std::tuple<double, int64_t, bool> last;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const TensorSpec& tensor = spec_.parameters[i];
    const double lr = step.lr * factor_at(lr_factors_[i], step.step);
    const std::tuple own = {lr, parameters[i].updates, tensor.is_muon_matrix};
    if (std::exchange(last, own) == own && i > 0) {
      continue;
    }
    if (!runs.empty()) {
      runs.back().end = tensor.offset;
    }
    runs.push_back({tensor.is_muon_matrix ? MuonStep{static_cast<float>(lr)}
                                          : update_rule(recipe_, lr, parameters[i].updates),
                    tensor.offset});
  }
  return runs;
}

}  // namespace lockstep
