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

// (q {N, T, heads * D}, k {N, S, heads * D}, v as k, and optionally a bias) -> y as q, and each
// row's normaliser {N, heads, T, 2}. That is the largest score and the sum of exp(score - largest):
// beside a mask of -1e9, a single log-sum-exp would lose the sum. With `packed`, one input
// {N, T, 3 * heads * D} holds q, k and v side by side. The bias has four axes, broadcasts to
// {N, heads, T, S}, is added to the scaled scores and has no gradient. It may hold -Inf, but must
// leave each query a key.
struct Attention {
  static constexpr const char* name = "attention";
  int64_t heads = 1;
  float scale = 1;
  bool causal = false;  // query t sees the keys up to t + S - T
  bool packed = false;
  int64_t group = 1;  // consecutive query heads that share one head of k and v
  float dropout = 0;  // of the weights after the softmax
  uint64_t dropout_key = 0;

  int sources() const { return packed ? 1 : 3; }  // the inputs before the bias

  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

// (dy, y, normaliser, the attention's inputs) -> dq, dk, dv; or one packed gradient.
struct AttentionGrad {
  static constexpr const char* name = "attention_grad";
  Attention attention;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

using MatMulOps = std::variant<MatMul, Attention, AttentionGrad>;

}  // namespace lockstep
