#pragma once

#include "lockstep/graph/op_facts.hpp"

namespace lockstep {

// A sliding window along one axis. A tap is one position within the window.
struct WindowDim {
  int64_t size = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;

  LOCKSTEP_PORTABLE int64_t outputs(int64_t inputs) const {
    const int64_t room = inputs + 2 * padding - dilation * (size - 1) - 1;
    return room < 0 ? 0 : room / stride + 1;
  }

  // May lie in the padding.
  LOCKSTEP_PORTABLE int64_t input_at(int64_t output, int64_t tap) const {
    return output * stride - padding + tap * dilation;
  }
};

struct Window {
  WindowDim rows;
  WindowDim columns;
};

// (x {N, C, H, W}, weights {K, C/groups, R, S}) -> {N, K, P, Q}
struct Conv {
  static constexpr const char* name = "conv";
  Window window;
  int64_t groups = 1;

  // Over channels-last feature maps, such a convolution is one matrix product.
  bool is_pointwise() const;

  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

// (dy, weights) -> dx. In a forward pass it is the transposed convolution.
struct ConvInputGrad {
  static constexpr const char* name = "conv_input_grad";
  Conv conv;
  Shape input;
  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

// (x, dy) -> dweights
struct ConvWeightGrad {
  static constexpr const char* name = "conv_weight_grad";
  Conv conv;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

// (x) -> y, choice (i32: the winning tap, row * columns.size + column). Of equal values the first
// wins; a NaN beats every number.
struct MaxPool {
  static constexpr const char* name = "max_pool";
  Window window;
  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

// (dy, choice) -> dx
struct MaxPoolGrad {
  static constexpr const char* name = "max_pool_grad";
  Window window;
  Shape input;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

using ConvOps = std::variant<Conv, ConvInputGrad, ConvWeightGrad, MaxPool, MaxPoolGrad>;

}  // namespace lockstep
