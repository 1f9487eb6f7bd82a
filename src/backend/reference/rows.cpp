// The float64 reference of the ops that work row by row.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/reference/node.hpp"

namespace lockstep {
namespace {

// One query of one head. The node's inputs from `first` on are the attention's.
struct Query {
  int64_t depth;
  int64_t place;              // of its result, in y
  int64_t at;                 // of its own values
  std::vector<int64_t> keys;  // of those that it sees
  int64_t value_shift;        // from a key to its value
  Numbers weights;
  double largest = 0;
  double sum = 0;

  Query(const ReferenceNode& node, const Attention& op, int first, int64_t index) {
    const Shape& q = node.in_shape(first);
    const int key_input = first + (op.packed ? 0 : 1);
    const int64_t length = node.in_shape(key_input)[1];
    const int64_t width = op.packed ? q[2] / 3 : q[2];
    const int64_t t = index % q[1];
    const int64_t head = index / q[1] % op.heads;
    const int64_t n = index / q[1] / op.heads;
    depth = width / op.heads;
    place = (n * q[1] + t) * width + head * depth;
    at = (n * q[1] + t) * q[2] + head * depth;
    value_shift = op.packed ? width : 0;
    Numbers scores;
    for (int64_t s = 0; s < (op.causal ? t + length - q[1] + 1 : length); ++s) {
      keys.push_back((n * length + s) * q[2] + head * depth + value_shift);
      double score = op.scale * dot(&node.in(first)[at], &node.in(key_input)[keys.back()]);
      if (const int bias = first + op.sources(); bias < std::ssize(node.node.inputs)) {
        const Shape all = {q[0], op.heads, q[1], length};
        score += node.in(bias)[broadcast_index(node.in_shape(bias), all, index * length + s)];
      }
      scores.push_back(score);
    }
    weights = log_softmax(scores, 0, std::ssize(scores));
    largest = std::ranges::max(scores);
    sum = std::exp(-std::ranges::max(weights));
    for (double& weight : weights) {
      weight = std::exp(weight);
    }
  }

  double dot(const double* a, const double* b) const {
    return std::inner_product(a, a + depth, b, 0.0);
  }

  void add(double* to, double factor, const double* from) const {
    for (int64_t d = 0; d < depth; ++d) {
      to[d] += factor * from[d];
    }
  }
};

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
      slopes[d] = norm == Distance::one || d == largest ? Abs{}.slope(slopes[d]) : 0;
    }
  }
  return distance;
}

}  // namespace

void ReferenceNode::compute(const LayerNorm& op) const {
  const int64_t width = out_shape().back();
  for (int64_t row = 0; row < out_size() / width; ++row) {
    const double* x = &in(0)[row * width];
    const double mean = std::accumulate(x, x + width, 0.0) / double(width);
    double variance = 0;
    for (int64_t c = 0; c < width; ++c) {
      variance += (x[c] - mean) * (x[c] - mean) / double(width);
    }
    out(1)[row] = mean;
    out(2)[row] = 1 / std::sqrt(variance + op.epsilon);
    for (int64_t c = 0; c < width; ++c) {
      out(0)[row * width + c] = (x[c] - mean) * out(2)[row] * in(1)[c] + in(2)[c];
    }
  }
}

void ReferenceNode::compute(const LayerNormGrad& /*op*/) const {
  const int64_t width = out_shape().back();
  for (int64_t row = 0; row < out_size() / width; ++row) {
    const double* dy = &in(0)[row * width];
    const auto unit = [&](int64_t c) { return (in(1)[row * width + c] - in(3)[row]) * in(4)[row]; };
    double offset = 0;
    double slope = 0;
    for (int64_t c = 0; c < width; ++c) {
      offset += dy[c] * in(2)[c] / double(width);
      slope += dy[c] * in(2)[c] * unit(c) / double(width);
      out(1)[c] += dy[c] * unit(c);
      out(2)[c] += dy[c];
    }
    for (int64_t c = 0; c < width; ++c) {
      out(0)[row * width + c] = in(4)[row] * (dy[c] * in(2)[c] - offset - slope * unit(c));
    }
  }
}

void ReferenceNode::compute(const Softmax& op) const {
  const int64_t width = out_shape().back();
  for (int64_t row = 0; row < out_size() / width; ++row) {
    const Numbers logs = log_softmax(in(0), row, width);
    for (int64_t c = 0; c < width; ++c) {
      out(0)[row * width + c] = op.logarithm ? logs[c] : std::exp(logs[c]);
    }
  }
}

void ReferenceNode::compute(const SoftmaxGrad& op) const {
  const int64_t width = out_shape().back();
  for (int64_t first = 0; first < out_size(); first += width) {
    const double* dy = &in(0)[first];
    const double* y = &in(1)[first];
    const double sum = op.logarithm ? std::accumulate(dy, dy + width, 0.0)
                                    : std::inner_product(dy, dy + width, y, 0.0);
    for (int64_t c = 0; c < width; ++c) {
      out(0)[first + c] = op.logarithm ? dy[c] - std::exp(y[c]) * sum : y[c] * (dy[c] - sum);
    }
  }
}

void ReferenceNode::compute(const Attention& op) const {
  const Numbers& v = in(op.sources() - 1);
  for (int64_t index = 0; index < std::ssize(out(1)) / 2; ++index) {
    const Query query(*this, op, 0, index);
    out(1)[2 * index] = query.largest;
    out(1)[2 * index + 1] = query.sum;
    for (size_t s = 0; s < query.keys.size(); ++s) {
      query.add(&out(0)[query.place], query.weights[s], &v[query.keys[s] + query.value_shift]);
    }
  }
}

void ReferenceNode::compute(const AttentionGrad& op) const {
  constexpr int first = 3;
  const int k = op.attention.packed ? 0 : 1;
  const int v = 2 * k;
  for (int64_t index = 0; index < std::ssize(in(2)) / 2; ++index) {
    const Query query(*this, op.attention, first, index);
    const double* dy = &in(0)[query.place];
    const double expected = query.dot(dy, &in(1)[query.place]);
    for (size_t s = 0; s < query.keys.size(); ++s) {
      const int64_t key = query.keys[s];
      const int64_t value = key + query.value_shift;
      const double dscore =
          op.attention.scale * query.weights[s] * (query.dot(dy, &in(first + v)[value]) - expected);
      query.add(&out(0)[query.at], dscore, &in(first + k)[key]);
      query.add(&out(k)[key], dscore, &in(first)[query.at]);
      query.add(&out(v)[value], query.weights[s], dy);
    }
  }
}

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

}  // namespace lockstep
