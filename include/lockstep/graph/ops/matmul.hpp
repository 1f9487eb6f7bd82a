#pragma once

#include "lockstep/graph/op_facts.hpp"

namespace lockstep {

// (a {..., M, K}, b {..., K, N}) -> {..., M, N}, after the transpositions. The leading axes are the
// same in all three. fuse_matmul_bias adds a third input, a bias {N} for every row.
struct MatMul {
  static constexpr const char* name = "matmul";
  bool transpose_a = false;
  bool transpose_b = false;

  // What the passes in backend/cuda/fuse_products.hpp add to a product of two matrices, for the GPU
  // alone. GELU is the tanh form.
  enum class Fused {
    nothing,
    gelu,            // of the product and any bias
    gelu_and_input,  // the same, and GELU's input is a second output
    gelu_gradient,   // times GELU's derivative at the third input, which has M * N elements
    sums_of_a,       // for a^T b: a second output {M} holds the sums down a's columns
    sums_of_b,       // likewise {N}, down b's
  };
  Fused fused = Fused::nothing;

  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

using MatMulOps = std::variant<MatMul>;

}  // namespace lockstep
