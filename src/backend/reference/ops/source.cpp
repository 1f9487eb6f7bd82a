#include "backend/reference/node.hpp"
#include "lockstep/backend/op_math.hpp"

namespace lockstep {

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
void ReferenceNode::compute(const LossSeed& /*op*/) const {
  out(0).assign(out_size(), constants.loss_seed);
}

template <>
void ReferenceNode::compute(const Scheduled& op) const {
  out(0)[0] = op.at(constants.step);
}

}  // namespace lockstep
