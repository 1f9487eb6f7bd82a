#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/reference/node.hpp"

namespace lockstep {

template <>
void ReferenceNode::compute(const Sum& /*op*/) const {
  for (int64_t at = 0; at < std::ssize(in(0)); ++at) {
    out(0)[broadcast_index(out_shape(), in_shape(0), at)] += in(0)[at];
  }
}

template <>
void ReferenceNode::compute(const ActivationStats& op) const {
  const Shape& shape = in_shape(0);
  const bool is_map = shape.size() == 4;
  const int64_t pixels = is_map ? shape[2] * shape[3] : 1;
  const int64_t centre = is_map ? shape[2] / 2 * shape[3] + shape[3] / 2 : 0;
  Numbers seen;
  for (int64_t at = 0; at < std::ssize(in(0)); ++at) {
    double value = in(0)[at];
    if (node.inputs.size() > 1) {
      const int64_t c = at / pixels % shape[1];
      value = (value - in(3)[c]) / std::sqrt(in(4)[c] + op.epsilon) * in(1)[c] + in(2)[c];
    }
    if (constants.stats == StatsScope::whole || at % pixels == centre) {
      seen.push_back(value);
    }
  }
  const auto count = static_cast<double>(seen.size());
  out(0) = {std::accumulate(seen.begin(), seen.end(), 0.0) / count, std::ranges::min(seen),
            std::ranges::max(seen), count};
}

// These have no outputs. check_op() computes the sums of the first two itself.
template <>
void ReferenceNode::compute(const AddGradient& /*op*/) const {}
template <>
void ReferenceNode::compute(const AddTotal& /*op*/) const {}
template <>
void ReferenceNode::compute(const AddMoments& /*op*/) const {}

}  // namespace lockstep
