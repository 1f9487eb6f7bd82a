#pragma once

#include "lockstep/graph/op_facts.hpp"

namespace lockstep {

// (q {N, T, heads * D}, k {N, S, heads / group * D}, v as k, and optionally a bias) -> y as q, and
// each row's normaliser {N, heads, T, 2}. That is the largest score and the sum of
// exp(score - largest): beside a mask of -1e9, a single log-sum-exp would lose the sum. With
// `packed`, one input holds q, k and v side by side along its last axis. The bias has four axes,
// broadcasts to {N, heads, T, S}, is added to the scaled scores and has no gradient. It may hold
// -Inf, but must leave each query a key.
struct Attention {
  static constexpr const char* name = "attention";
  int64_t heads = 1;  // of the queries
  float scale = 1;
  bool causal = false;  // query t sees the keys up to t + S - T
  bool packed = false;
  int64_t group = 1;  // consecutive query heads that share one head of k and v
  // The weights after the softmax are multiplied by DropoutMask{{N, heads, T, S}, dropout, key}.
  float dropout = 0;
  uint64_t dropout_key = 0;

  int sources() const { return packed ? 1 : 3; }  // the inputs before the bias
  int64_t key_heads() const { return heads / group; }
  int64_t first_input_heads() const { return packed ? heads + 2 * key_heads() : heads; }
  int64_t depth(const Shape& first_input) const { return first_input[2] / first_input_heads(); }

  // Where q (source 0), k (1) or v (2) starts along the last axis of its input, counted in heads.
  int64_t first_head(int source) const {
    return packed && source > 0 ? heads + (source - 1) * key_heads() : 0;
  }

  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

// (dy, y, normaliser, the attention's inputs) -> dq, dk, dv; or one packed gradient. dk and dv are
// sums over each group's heads, in order.
struct AttentionGrad {
  static constexpr const char* name = "attention_grad";
  Attention attention;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

using AttentionOps = std::variant<Attention, AttentionGrad>;

}  // namespace lockstep
