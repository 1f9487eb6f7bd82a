#include <algorithm>
#include <cmath>

#include "backend/reference/node.hpp"

namespace lockstep {
namespace {

// The index in the table of element `at` of the gathered rows, or -1.
int64_t table_index(const Shape& table, const Numbers& indices, int64_t at) {
  const int64_t width = element_count(table) / table[0];
  const auto row = static_cast<int64_t>(indices[at / width]);
  return row < 0 || row >= table[0] ? -1 : row * width + at % width;
}

// A distance, and its slope along each of the differences x - code.
double distance_with_slopes(Distance norm, const double* x, const double* code, Numbers& slopes) {
  double distance = 0;
  size_t largest = 0;
  for (size_t d = 0; d < slopes.size(); ++d) {
    slopes[d] = x[d] - code[d];
    distance += norm == Distance::two ? slopes[d] * slopes[d] : std::abs(slopes[d]);
    largest = std::abs(slopes[d]) > std::abs(slopes[largest]) ? d : largest;
  }
  if (norm != Distance::one) {
    distance = norm == Distance::two ? std::sqrt(distance) : std::abs(slopes[largest]);
  }
  for (size_t d = 0; d < slopes.size(); ++d) {
    if (norm == Distance::two) {
      slopes[d] = distance > 0 ? slopes[d] / distance : 0;
    } else {
      slopes[d] = norm == Distance::one || d == largest ? Abs{}.derivative(slopes[d]) : 0;
    }
  }
  return distance;
}

}  // namespace

template <>
void ReferenceNode::compute(const Gather& /*op*/) const {
  for (int64_t at = 0; at < out_size(); ++at) {
    const int64_t index = table_index(in_shape(0), in(1), at);
    out(0)[at] = index < 0 ? cast_to_output(NAN) : in(0)[index];
  }
}

template <>
void ReferenceNode::compute(const GatherGrad& op) const {
  for (int64_t at = 0; at < std::ssize(in(0)); ++at) {
    if (const int64_t index = table_index(op.table, in(1), at); index >= 0) {
      out(0)[index] += in(0)[at];
    }
  }
}

template <>
void ReferenceNode::compute(const ScatterAdd& /*op*/) const {
  out(0) = in(0);
  const int64_t width = out_size() / out_shape()[0];
  for (int64_t at = 0; at < std::ssize(in(2)); ++at) {
    const int64_t index = table_index(out_shape(), in(1), at);
    out(0)[index < 0 ? at % width : index] += index < 0 ? NAN : in(2)[at];
  }
}

template <>
void ReferenceNode::compute(const Lookup& /*op*/) const {
  const int64_t pixels = out_size() / out_shape()[0] / out_shape()[1];
  for (int64_t at = 0; at < out_size(); ++at) {
    const int64_t row = at / pixels % in_shape(1)[0];
    out(0)[at] = in(1)[row * Lookup::entries + static_cast<int64_t>(in(0)[at])];
  }
}

template <>
void ReferenceNode::compute(const NearestCode& op) const {
  const int64_t depth = in_shape(0)[1];
  Numbers slopes(depth);
  for (int64_t m = 0; m < in_shape(0)[0]; ++m) {
    double& least = out(0)[2 * m];
    least = INFINITY;
    for (int64_t k = 0; k < in_shape(1)[0]; ++k) {
      const double distance =
          distance_with_slopes(op.norm, &in(0)[m * depth], &in(1)[k * depth], slopes);
      out(0)[2 * m + 1] += distance;
      if (distance < least && !(op.skips_own && k == m)) {
        least = distance;
        out(1)[m] = double(k);
      }
    }
    out(2)[static_cast<size_t>(out(1)[m])] += 1;
  }
}

template <>
void ReferenceNode::compute(const NearestCodeGrad& op) const {
  const int64_t depth = in_shape(1)[1];
  Numbers slopes(depth);
  for (int64_t m = 0; m < in_shape(1)[0]; ++m) {
    for (int64_t k = 0; k < in_shape(2)[0]; ++k) {
      distance_with_slopes(op.norm, &in(1)[m * depth], &in(2)[k * depth], slopes);
      const double weight = in(0)[2 * m + 1] + (in(3)[m] == double(k) ? in(0)[2 * m] : 0);
      for (int64_t d = 0; d < depth; ++d) {
        out(0)[m * depth + d] += weight * slopes[d];
        out(1)[k * depth + d] -= weight * slopes[d];
      }
    }
  }
}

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
