// The float64 reference of the ops that only move or look at elements.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/reference/node.hpp"

namespace lockstep {
namespace {

int64_t source_of(const Strided& copy, int64_t at) {
  int64_t index = copy.offset;
  for (int64_t axis = std::ssize(copy.shape) - 1; axis >= 0; --axis) {
    index += at % copy.shape[axis] * copy.strides[axis];
    at /= copy.shape[axis];
  }
  return index;
}

// The index in the table of element `at` of the gathered rows, or -1.
int64_t table_index(const Shape& table, const Numbers& indices, int64_t at) {
  const int64_t width = element_count(table) / table[0];
  const auto row = static_cast<int64_t>(indices[at / width]);
  return row < 0 || row >= table[0] ? -1 : row * width + at % width;
}

}  // namespace

void ReferenceNode::compute(const Strided& op) const {
  for (int64_t at = 0; at < out_size(); ++at) {
    out(0)[at] = in(0)[source_of(op, at)];
  }
}

void ReferenceNode::compute(const StridedGrad& op) const {
  for (int64_t at = 0; at < std::ssize(in(0)); ++at) {
    out(0)[source_of(op.copy, at)] = in(0)[at];
  }
}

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

void ReferenceNode::compute(const Gather& /*op*/) const {
  for (int64_t at = 0; at < out_size(); ++at) {
    const int64_t index = table_index(in_shape(0), in(1), at);
    out(0)[at] = index < 0 ? NAN : in(0)[index];
  }
}

void ReferenceNode::compute(const GatherGrad& op) const {
  for (int64_t at = 0; at < std::ssize(in(0)); ++at) {
    if (const int64_t index = table_index(op.table, in(1), at); index >= 0) {
      out(0)[index] += in(0)[at];
    }
  }
}

void ReferenceNode::compute(const Convert& /*op*/) const {
  for (int64_t at = 0; at < out_size(); ++at) {
    out(0)[at] = std::abs(in(0)[at]) < 0x1p31 ? std::trunc(in(0)[at]) : INT32_MAX;
  }
}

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

}  // namespace lockstep
