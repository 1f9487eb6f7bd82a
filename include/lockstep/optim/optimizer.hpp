#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "lockstep/config/optimizer_recipe.hpp"
#include "lockstep/core/portable.hpp"

// One update of one weight, for host and device. A rule uses the first `slots` of its two state
// values; `decay` is the weight decay of this tensor.

namespace lockstep {

struct PlainSgd {
  static constexpr int slots = 0;
  float lr;

  LOCKSTEP_PORTABLE void operator()(float& weight, float gradient, float decay, float& /*first*/,
                                    float& /*second*/) const {
    weight -= lr * (gradient + decay * weight);
  }
};

struct MomentumSgd {
  static constexpr int slots = 1;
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

// A running average. Each share is rounded from double: 1 - 0.999F is wrong in its fifth digit.
// With two products, an average that has overflowed stays infinite and does not turn into NaN.
struct Average {
  float old_share;
  float new_share;

  LOCKSTEP_PORTABLE void move(float& average, float value) const {
    average = old_share * average + new_share * value;
  }
};

struct Adam {
  static constexpr int slots = 2;
  float lr;
  float corrected_lr;          // rate / (1 - beta1^t)
  float deviation_correction;  // 1 / sqrt(1 - beta2^t)
  Average of_gradient;
  Average of_square;
  float epsilon;
  bool decoupled;  // AdamW

  LOCKSTEP_PORTABLE void operator()(float& weight, float gradient, float decay, float& mean,
                                    float& square) const {
    gradient += decoupled ? 0.0F : decay * weight;
    const float shrink = decoupled ? lr * decay * weight : 0.0F;
    of_gradient.move(mean, gradient);
    of_square.move(square, gradient * gradient);
    weight -= shrink + corrected_lr * mean / (std::sqrt(square) * deviation_correction + epsilon);
  }
};

struct RmsProp {
  static constexpr int slots = 2;
  float lr;
  float momentum;
  Average of_square;
  float epsilon;

  LOCKSTEP_PORTABLE void operator()(float& weight, float gradient, float decay, float& velocity,
                                    float& square) const {
    gradient += decay * weight;
    of_square.move(square, gradient * gradient);
    velocity = momentum * velocity + gradient / (std::sqrt(square) + epsilon);
    weight -= lr * velocity;
  }
};

// TensorFlow's form: epsilon under the root, and the rate inside the velocity.
struct RmsPropTf {
  static constexpr int slots = 2;
  float lr;
  float momentum;
  Average of_square;
  float epsilon;

  LOCKSTEP_PORTABLE void operator()(float& weight, float gradient, float decay, float& velocity,
                                    float& square) const {
    gradient += decay * weight;
    of_square.move(square, gradient * gradient);
    velocity = momentum * velocity + lr * gradient / std::sqrt(square + epsilon);
    weight -= velocity;
  }
};

using UpdateRule = std::variant<PlainSgd, MomentumSgd, Adam, RmsProp, RmsPropTf>;

// The rule for the floats [first, end) of the parameters. The edges are those of tensors.
struct RuleRun {
  UpdateRule rule;
  int64_t first = 0;
  int64_t end = INT64_MAX;
};

struct Update {
  std::vector<RuleRun> runs;  // in order, covering all; they differ only in the rate
  float gradient_scale = 1;   // multiplies the summed gradient first: clipping, and padding's share
  float weight_decay = 0;     // for tensors whose spec says that they decay
};

// The rule for the update that follows `step` finished ones.
UpdateRule update_rule(const OptimizerRecipe& recipe, double lr, int64_t step);

struct SlotSpec {
  std::string name;  // PyTorch's
  float initial = 0;
};

std::vector<SlotSpec> optimizer_slots(const OptimizerRecipe& recipe);

}  // namespace lockstep
