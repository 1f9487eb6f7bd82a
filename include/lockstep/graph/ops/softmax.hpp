#pragma once

#include "lockstep/graph/op_facts.hpp"

namespace lockstep {

// (x) -> the softmax along the last axis, or its logarithm.
struct Softmax {
  static constexpr const char* name = "softmax";
  bool logarithm = false;
  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

// (dy, y) -> dx
struct SoftmaxGrad {
  static constexpr const char* name = "softmax_grad";
  bool logarithm = false;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

// (logits {N, K}, labels i32 {N}) -> loss {N}, correct {N}, counted {N}, loss without smoothing
// {N}, normaliser {N, 2}. `correct` and `counted` are 0 or 1; of equal logits the first is the
// prediction. A negative label gives zeros in the first four, and no gradient; a label of K or more
// gives a NaN loss. The normaliser is the largest logit, and the sum of exp(logit - largest).
// Smoothing is spread over all K classes, as in PyTorch.
struct CrossEntropy {
  static constexpr const char* name = "cross_entropy";
  float smoothing = 0;

  // Only the GPU's passes set these two.
  int64_t padding = 0;  // the last columns of the logits, which are not classes and are ignored
  bool gives_gradient = false;  // a sixth output: dlogits, with the loss seed as dloss

  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

// (dloss {N}, logits, labels, normaliser) -> dlogits
struct CrossEntropyGrad {
  static constexpr const char* name = "cross_entropy_grad";
  float smoothing = 0;
  int64_t padding = 0;  // as in CrossEntropy; these columns get zeros
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

using SoftmaxOps = std::variant<Softmax, SoftmaxGrad, CrossEntropy, CrossEntropyGrad>;

}  // namespace lockstep
