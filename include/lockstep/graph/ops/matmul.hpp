#pragma once

#include "lockstep/graph/op_facts.hpp"

namespace lockstep {

// (a {..., M, K}, b {..., K, N}) -> {..., M, N}, after the transpositions. The leading axes are the
// same in all three. fuse_matmul_bias adds a third input, a bias {N} for every row.
struct MatMul {
  static constexpr const char* name = "matmul";
  bool transpose_a = false;
  bool transpose_b = false;

  // The fused forms, which only the GPU's passes set; backend/cuda/fuse_products.hpp describes
  // them.
  enum class Activation { none, gelu, gelu_gradient };
  Activation activation = Activation::none;
  bool gives_bias_gradient = false;

  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

using MatMulOps = std::variant<MatMul>;

}  // namespace lockstep
