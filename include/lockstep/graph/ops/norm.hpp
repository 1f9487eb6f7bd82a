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

// A DropoutMask on a residual branch, which a fused layer norm draws for itself.
struct BranchDropout {
  float probability = 0;
  uint64_t key = 0;
  int64_t rows_per_sample = 1;
};

// (x {..., C}, weight {C}, bias {C}) -> y, mean {rows}, 1 / sqrt(biased variance + epsilon) {rows}
struct LayerNorm {
  static constexpr const char* name = "layer_norm";
  float epsilon = 1e-5F;

  // The fused forms, which only the GPU's passes set. Their operands are appended in this order.
  bool adds_residual = false;  // takes a branch, and gives and normalises x + dropout(branch)
  bool rounds_copy = false;    // gives y in half precision too
  BranchDropout dropout = {};

  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

// (dy, x, weight, mean, inverse deviation) -> dx, dweight, dbias
struct LayerNormGrad {
  static constexpr const char* name = "layer_norm_grad";

  // The fused forms, likewise. The branch's gradient is dropout(dx).
  bool adds_to_dy = false;    // takes a second term of dy
  bool adds_to_dx = false;    // takes the residual stream's gradient, and adds it to dx
  bool sums_columns = false;  // gives the column sums {C} of the branch's gradient
  bool gives_branch = false;  // gives the branch's gradient, in any precision
  BranchDropout dropout = {};

  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

using NormOps = std::variant<BatchNorm, BatchNormGrad, LayerNorm, LayerNormGrad>;

}  // namespace lockstep
