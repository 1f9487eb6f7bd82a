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
// checkpoints pick the rule up from UpdateRule.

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

using UpdateRule = std::variant<PlainSgd, MomentumSgd, Adam, RmsProp, RmsPropTf>;

// The rule for the elements [first, end) of the flat parameters: a whole number of tensors.
struct ParamGroup {
  UpdateRule rule;
  int64_t first = 0;
  int64_t end = INT64_MAX;
};

struct Update {
  std::vector<ParamGroup> runs;  // in order, covering all; they differ in lr and bias correction
  float gradient_scale = 1;      // applied to the summed gradient first, as for clipping
  float weight_decay = 0;        // for tensors whose spec says that they decay
};

// The rule for the update that follows a tensor's `updates` finished ones.
UpdateRule update_rule(const OptimizerRecipe& recipe, double lr, int64_t updates);

std::vector<SlotSpec> optimizer_slots(const OptimizerRecipe& recipe);

}  // namespace lockstep
