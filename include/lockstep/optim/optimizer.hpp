#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "lockstep/config/optimizer_recipe.hpp"
#include "lockstep/core/portable.hpp"

// The update rules. Each updates one weight, on the host or the GPU. It uses the first `slots` of
// its two state values; `decay` is the weight decay of the weight's tensor.
//
// To add an optimizer:
// 1. Add it to OptimizerKind, and its name and defaults to `optimizers` in config/recipe.cpp.
// 2. Write its rule here, with `slots`, slot_specs() and operator(), and list it in UpdateRule.
// 3. Give it a case in update_rule().
// After step 1, the build fails until steps 2 and 3 are complete. Both back ends and the
// checkpoints pick the rule up from UpdateRule. A rule that needs a tensor's norms is Layerwise.

namespace lockstep {

// One array of optimizer state, shaped as the parameters.
struct SlotSpec {
  std::string name;  // PyTorch's
  float initial = 0;
};

struct PlainSgd {
  static constexpr int slots = 0;
  static std::array<SlotSpec, 0> slot_specs() { return {}; }
  float lr;

  LOCKSTEP_PORTABLE void operator()(float& weight, float gradient, float decay, float& /*first*/,
                                    float& /*second*/) const {
    weight -= lr * (gradient + decay * weight);
  }
};

struct MomentumSgd {
  static constexpr int slots = 1;
  static std::array<SlotSpec, 1> slot_specs() { return {{{"momentum_buffer"}}}; }
  float lr;
  float momentum;
  bool nesterov;

  LOCKSTEP_PORTABLE void operator()(float& weight, float gradient, float decay, float& velocity,
                                    float& /*second*/) const {
    gradient += decay * weight;
    velocity = momentum * velocity + gradient;
    weight -= lr * (nesterov ? gradient + momentum * velocity : velocity);
  }
};

// An exponential moving average. Each factor is rounded from double: 1 - 0.999F is wrong in its
// fifth digit. With two products, an average that has overflowed stays infinite and never becomes
// NaN.
struct Average {
  float old_factor;
  float new_factor;

  LOCKSTEP_PORTABLE void update(float& average, float value) const {
    average = old_factor * average + new_factor * value;
  }
};

struct Adam {
  static constexpr int slots = 2;
  static std::array<SlotSpec, 2> slot_specs() { return {{{"exp_avg"}, {"exp_avg_sq"}}}; }
  float lr;
  float corrected_lr;          // lr / (1 - beta1^t)
  float deviation_correction;  // 1 / sqrt(1 - beta2^t)
  Average of_gradient;
  Average of_square;
  float epsilon;
  bool decoupled;  // AdamW

  LOCKSTEP_PORTABLE void operator()(float& weight, float gradient, float decay, float& mean,
                                    float& square) const {
    gradient += decoupled ? 0.0F : decay * weight;
    const float shrink = decoupled ? lr * decay * weight : 0.0F;
    of_gradient.update(mean, gradient);
    of_square.update(square, gradient * gradient);
    weight -= shrink + corrected_lr * mean / (std::sqrt(square) * deviation_correction + epsilon);
  }
};

struct RmsProp {
  static constexpr int slots = 2;
  static std::array<SlotSpec, 2> slot_specs() { return {{{"momentum_buffer"}, {"square_avg"}}}; }
  float lr;
  float momentum;
  Average of_square;
  float epsilon;

  LOCKSTEP_PORTABLE void operator()(float& weight, float gradient, float decay, float& velocity,
                                    float& square) const {
    gradient += decay * weight;
    of_square.update(square, gradient * gradient);
    velocity = momentum * velocity + gradient / (std::sqrt(square) + epsilon);
    weight -= lr * velocity;
  }
};

// TensorFlow's form: epsilon under the root, and the lr inside the velocity.
struct RmsPropTf {
  static constexpr int slots = 2;
  static std::array<SlotSpec, 2> slot_specs() { return {{{"momentum_buffer"}, {"square_avg", 1}}}; }
  float lr;
  float momentum;
  Average of_square;
  float epsilon;

  LOCKSTEP_PORTABLE void operator()(float& weight, float gradient, float decay, float& velocity,
                                    float& square) const {
    gradient += decay * weight;
    of_square.update(square, gradient * gradient);
    velocity = momentum * velocity + lr * gradient / std::sqrt(square + epsilon);
    weight -= velocity;
  }
};

// A rule that scales each tensor's step by a trust ratio. The back end takes the norms of the
// weights and of measure(), which changes no state, and passes their trust() to operator().
template <class Rule>
concept Layerwise = requires(Rule rule) {
  rule.trust(0.0, 0.0, 0.0F);
};

// You, Gitman and Ginsburg (2017), algorithm 1.
struct Lars {
  static constexpr int slots = 1;
  static std::array<SlotSpec, 1> slot_specs() { return {{{"momentum_buffer"}}}; }
  float lr;
  float momentum;
  float trust_coefficient;

  LOCKSTEP_PORTABLE float measure(float /*weight*/, float gradient, float /*decay*/,
                                  float /*velocity*/, float /*second*/) const {
    return gradient;
  }

  LOCKSTEP_PORTABLE double trust(double weight_norm, double gradient_norm, float decay) const {
    return trust_coefficient * weight_norm / (gradient_norm + decay * weight_norm);
  }

  LOCKSTEP_PORTABLE void operator()(float& weight, float gradient, float decay, float& velocity,
                                    float& /*second*/, float trust_ratio) const {
    velocity = momentum * velocity + lr * trust_ratio * (gradient + decay * weight);
    weight -= velocity;
  }
};

// You et al. (2020), algorithm 2.
struct Lamb {
  static constexpr int slots = 2;
  static std::array<SlotSpec, 2> slot_specs() { return Adam::slot_specs(); }
  float lr;
  float mean_correction;  // 1 / (1 - beta1^t)
  float deviation_correction;
  Average of_gradient;
  Average of_square;
  float epsilon;

  LOCKSTEP_PORTABLE float direction(float weight, float gradient, float decay, float& mean,
                                    float& square) const {
    of_gradient.update(mean, gradient);
    of_square.update(square, gradient * gradient);
    return mean_correction * mean / (std::sqrt(square) * deviation_correction + epsilon) +
           decay * weight;
  }

  LOCKSTEP_PORTABLE float measure(float weight, float gradient, float decay, float mean,
                                  float square) const {
    return direction(weight, gradient, decay, mean, square);
  }

  LOCKSTEP_PORTABLE double trust(double weight_norm, double direction_norm, float /*decay*/) const {
    return weight_norm / direction_norm;
  }

  LOCKSTEP_PORTABLE void operator()(float& weight, float gradient, float decay, float& mean,
                                    float& square, float trust_ratio) const {
    weight -= lr * trust_ratio * direction(weight, gradient, decay, mean, square);
  }
};

// It is 1 where a norm is 0, and for the tensors of --no-decay.
template <Layerwise Rule>
LOCKSTEP_PORTABLE float trust_ratio(const Rule& rule, double weight_squares,
                                    double measured_squares, bool decays, float decay) {
  return decays && weight_squares > 0 && measured_squares > 0
             ? static_cast<float>(
                   rule.trust(std::sqrt(weight_squares), std::sqrt(measured_squares), decay))
             : 1.0F;
}

// Muon takes two rules, between which a graph orthogonalises the directions (optim/muon.hpp). Its
// matrices borrow the slots of AdamW: the momentum lies in the first, and the direction in the
// second, which is 0 between steps.
struct MuonDirection {
  static constexpr int slots = 2;
  static std::array<SlotSpec, 2> slot_specs() { return Adam::slot_specs(); }
  Average of_gradient;

  LOCKSTEP_PORTABLE void operator()(float& /*weight*/, float gradient, float /*decay*/, float& mean,
                                    float& direction) const {
    of_gradient.update(mean, gradient);
    direction = mean;
    of_gradient.update(direction, gradient);  // Nesterov's look ahead
  }
};

struct MuonStep {
  static constexpr int slots = 2;
  static std::array<SlotSpec, 2> slot_specs() { return Adam::slot_specs(); }
  float lr;

  LOCKSTEP_PORTABLE void operator()(float& weight, float /*gradient*/, float decay, float& /*mean*/,
                                    float& direction) const {
    weight -= lr * (direction + decay * weight);
    direction = 0;
  }
};

using UpdateRule = std::variant<PlainSgd, MomentumSgd, Adam, RmsProp, RmsPropTf, Lars, Lamb,
                                MuonDirection, MuonStep>;

// As torch.lerp, which returns `value` exactly at a share of 1.
LOCKSTEP_PORTABLE float moved_average(float average, float value, float share) {
  const float gap = value - average;
  return share < 0.5F ? average + share * gap : value - (1 - share) * gap;
}

// The rule for the elements [first, end) of the flat parameters: a whole number of tensors.
struct ParamGroup {
  UpdateRule rule;
  int64_t first = 0;
  int64_t end = INT64_MAX;
};

inline bool is_layerwise(const ParamGroup& run) {
  return std::visit([]<class Rule>(const Rule& /*rule*/) { return Layerwise<Rule>; }, run.rule);
}

struct Update {
  std::vector<ParamGroup> runs;  // in order; a parameter outside them stays as it is
  float gradient_scale = 1;      // applied to the summed gradient first, as for clipping
  float weight_decay = 0;        // for tensors whose spec says that they decay
  bool ends_step = true;         // if so, the running statistics and the average move too
  float average_share = 0;       // of the new weights in ModelState::average
};

// The rule for the update that follows a tensor's `updates` finished ones. For muon it is the rule
// of the tensors other than its matrices.
UpdateRule update_rule(const OptimizerRecipe& recipe, double lr, int64_t updates);

// An average that keeps this share of its old value.
Average average_with_decay(double beta);

std::vector<SlotSpec> optimizer_slots(const OptimizerRecipe& recipe);

}  // namespace lockstep
