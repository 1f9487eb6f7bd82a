// The reference for Elementwise, and for the ops without inputs (graph/ops/source.hpp).

#include "backend/reference/node.hpp"
#include "lockstep/backend/op_math.hpp"

namespace lockstep {

template <>
void ReferenceNode::compute(const Elementwise& op) const {
  const bool in_integers = !node.inputs.empty() && !is_float(graph.values[node.inputs[0]].dtype);
  visit_function(op, [&]<class Function>(Function function) {
    for (int64_t at = 0; at < out_size(); ++at) {
      double x[2] = {};
      for (int i = 0; i < std::ssize(node.inputs); ++i) {
        x[i] = in(i)[broadcast_index(in_shape(i), out_shape(), at)];
      }
      if constexpr (TakesIntegers<Function>) {
        if (in_integers) {
          out(0)[at] = cast_to_output(evaluate(function, int64_t(x[0]), int64_t(x[1])));
          continue;
        }
      }
      out(0)[at] = cast_to_output(evaluate(function, x[0], x[1]));
    }
  });
}

template <>
void ReferenceNode::compute(const Literal& op) const {
  out(0) = widened(*op.tensor);
}

template <>
void ReferenceNode::compute(const DropoutMask& op) const {
  const int64_t elements = out_size() / op.shape[0];
  for (int64_t at = 0; at < out_size(); ++at) {
    const int64_t element = at % elements;
    const RandomWords words =
        random_words(op.key, constants.step, span.position + at / elements, element / 4);
    const bool dropped = unit_float(words.word[element % 4]) < op.probability;
    out(0)[at] = dropped ? 0 : 1 / (1 - double(op.probability));
  }
}

template <>
void ReferenceNode::compute(const Uniform& op) const {
  const int64_t elements = out_size() / op.samples();
  for (int64_t at = 0; at < out_size(); ++at) {
    const int64_t element = at % elements;
    const int64_t position = op.per_sample ? span.position + at / elements : 0;
    out(0)[at] =
        unit_float(random_words(op.key, constants.step, position, element / 4).word[element % 4]);
  }
}

template <>
void ReferenceNode::compute(const BatchValue& op) const {
  out(0)[0] = constants.batch_values[op.index];
}

template <>
void ReferenceNode::compute(const LossSeed& /*op*/) const {
  out(0).assign(out_size(), constants.loss_seed);
}

template <>
void ReferenceNode::compute(const Scheduled& op) const {
  out(0)[0] = op.at(constants.step);
}

}  // namespace lockstep
