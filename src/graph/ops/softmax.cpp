#include "lockstep/graph/ops/softmax.hpp"

#include "lockstep/graph/builder.hpp"

namespace lockstep {

OpFacts Softmax::facts(Inputs& in) const {
  in.require(!in[0].empty(), "at least one axis");
  return {{{in[0]}}, {Autocast::fp32_before_product}, Needs::row_major, Samples::separate, 0};
}

ValueId Softmax::vjp(BackwardBuilder& b, int /*i*/) const {
  return b.apply(SoftmaxGrad{logarithm}, {b.dy, b.out(0)});
}

OpFacts SoftmaxGrad::facts(Inputs& in) const {
  return {{{in[0]}}, {Autocast::fp32}, Needs::row_major, Samples::separate, 0};
}

OpFacts CrossEntropy::facts(Inputs& in) const {
  in.require(in[0].size() == 2 && in[1] == Shape{in[0][0]}, "a row of logits for each label");
  in.require_indices(1);
  std::vector<TensorType> outputs(4, {in[1]});
  outputs.push_back({{in[0][0], 2}});
  if (gives_gradient) {
    outputs.push_back({in[0]});
  }
  return {outputs, {Autocast::fp32}, Needs::row_major, Samples::separate, 0};
}

ValueId CrossEntropy::vjp(BackwardBuilder& b, int /*i*/) const {
  return b.apply(CrossEntropyGrad{smoothing, padding}, {b.dy, b.in(0), b.in(1), b.out(4)});
}

OpFacts CrossEntropyGrad::facts(Inputs& in) const {
  in.require_indices(2);
  return {{{in[1]}}, {Autocast::follow, {1}}, Needs::row_major, Samples::separate, 0};
}

}  // namespace lockstep
