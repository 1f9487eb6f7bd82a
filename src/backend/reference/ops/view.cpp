#include <algorithm>

#include "backend/reference/node.hpp"

namespace lockstep {

template <>
void ReferenceNode::compute(const Reshape& /*op*/) const {
  out(0) = in(0);
}

template <>
void ReferenceNode::compute(const View& op) const {
  for (int64_t at = 0; at < out_size(); ++at) {
    out(0)[at] = in(0)[op.offset + strided_index(op.shape, op.strides, at)];
  }
}

template <>
void ReferenceNode::compute(const ViewGrad& op) const {
  for (int64_t at = 0; at < std::ssize(in(0)); ++at) {
    out(0)[op.view.offset + strided_index(op.view.shape, op.view.strides, at)] = in(0)[at];
  }
}

template <>
void ReferenceNode::compute(const Concat& op) const {
  const int64_t outer = element_count({out_shape().begin(), out_shape().begin() + op.axis});
  auto next = out(0).begin();
  for (int64_t o = 0; o < outer; ++o) {
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      const int64_t length = std::ssize(in(i)) / outer;
      next = std::copy_n(&in(i)[o * length], length, next);
    }
  }
}

}  // namespace lockstep
