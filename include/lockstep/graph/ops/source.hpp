#pragma once

#include <memory>

#include "lockstep/core/tensor.hpp"
#include "lockstep/graph/op_facts.hpp"

namespace lockstep {

// () -> a constant.
struct Literal {
  static constexpr const char* name = "literal";
  std::shared_ptr<const Tensor> tensor;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

// () -> 0 with this probability, else 1 / (1 - probability); see dropout_factor().
struct DropoutMask {
  static constexpr const char* name = "dropout_mask";
  Shape shape;  // {N, ...}
  float probability = 0;
  uint64_t key = 0;

  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

// () -> random numbers in [0, 1), from the words that dropout_factor() describes.
struct Uniform {
  static constexpr const char* name = "uniform";
  Shape shape;
  uint64_t key = 0;
  bool per_sample = true;  // the shape is {N, ...}; or else every grain draws as position 0

  int64_t samples() const { return per_sample ? shape.at(0) : 1; }

  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

// () -> the scalar StepConstants::batch_values[index].
struct BatchValue {
  static constexpr const char* name = "batch_value";
  static constexpr int count = 17;
  int index = 0;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

// () -> StepConstants::loss_seed in every element: where the backward pass starts.
struct LossSeed {
  static constexpr const char* name = "loss_seed";
  Shape shape;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

// () -> a scalar that depends on the step: values[i] from steps[i] on, and 1 before the first.
struct Scheduled {
  static constexpr const char* name = "scheduled";
  static constexpr int max_changes = 8;
  int changes = 0;
  int64_t steps[max_changes] = {};  // rising
  float values[max_changes] = {};

  LOCKSTEP_PORTABLE float at(int64_t step) const {
    float value = 1;
    for (int i = 0; i < max_changes; ++i) {
      value = i < changes && steps[i] <= step ? values[i] : value;
    }
    return value;
  }

  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

// The ops without inputs.
using SourceOps = std::variant<Literal, DropoutMask, Uniform, BatchValue, LossSeed, Scheduled>;

}  // namespace lockstep
