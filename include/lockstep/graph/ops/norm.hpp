#pragma once

#include <cmath>

#include "lockstep/graph/op_facts.hpp"
#include "lockstep/graph/ops/conv.hpp"

namespace lockstep {

// (x {N, C} or {N, C, H, W}, weight {C}, bias {C}) -> y, mean {C}, biased variance {C}, over this
// grain alone.
struct BatchNorm {
  static constexpr const char* name = "batch_norm";
  float epsilon = 1e-5F;

  // The fused forms, which the passes in compiler/passes.hpp set and describe.
  bool relu = false;
  float ceiling = INFINITY;  // of the ReLU: 6 for ReLU6
  bool adds_residual = false;
  bool saves_mask = false;
  bool pools = false;
  bool saves_choice = false;
  WindowDim pool = {};  // along both axes

  // How many channels share a byte of the mask.
  static constexpr int mask_bits(int64_t channels) { return channels % 8 == 0 ? 8 : 1; }

  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

// (dy, x, weight, bias, mean, variance) -> dx, dweight, dbias
struct BatchNormGrad {
  static constexpr const char* name = "batch_norm_grad";
  BatchNorm norm;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

// (x {..., C}, weight {C}, bias {C}) -> y, mean {rows}, 1 / sqrt(biased variance + epsilon) {rows}
struct LayerNorm {
  static constexpr const char* name = "layer_norm";
  float epsilon = 1e-5F;
  bool adds_residual = false;
  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

// (dy, x, weight, mean, inverse deviation) -> dx, dweight, dbias
struct LayerNormGrad {
  static constexpr const char* name = "layer_norm_grad";
  bool adds_residual = false;
  bool rounds_copy = false;
  bool sums_columns = false;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

using NormOps = std::variant<BatchNorm, BatchNormGrad, LayerNorm, LayerNormGrad>;

}  // namespace lockstep
