#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/reference/node.hpp"
#include "lockstep/core/random.hpp"

namespace lockstep {
namespace {

double dropout_at(const ReferenceNode& node, const Attention& op, int64_t sample, int64_t element) {
  if (op.dropout == 0) {
    return 1;
  }
  const RandomWords words =
      random_words(op.dropout_key, node.constants.step, node.span.position + sample, element / 4);
  return unit_float(words.word[element % 4]) < op.dropout ? 0 : 1 / (1 - double(op.dropout));
}

// One query of one head. Input `first` of the node is q, or the packed q, k and v.
struct Query {
  int64_t depth;
  int64_t place;              // offset of its result in y
  int64_t at;                 // offset of the query in q
  std::vector<int64_t> keys;  // offsets of the keys that it sees
  int64_t value_shift;        // from a key to its value
  Numbers weights;
  Numbers kept;  // the dropout's factor for each weight
  double largest = 0;
  double sum = 0;

  Query(const ReferenceNode& node, const Attention& op, int first, int64_t index) {
    const Shape& q = node.in_shape(first);
    const int key_input = first + (op.packed ? 0 : 1);
    const int64_t length = node.in_shape(key_input)[1];
    const int64_t key_stride = node.in_shape(key_input)[2];
    const int64_t t = index % q[1];
    const int64_t head = index / q[1] % op.heads;
    const int64_t n = index / q[1] / op.heads;
    depth = op.depth(q);
    place = ((n * q[1] + t) * op.heads + head) * depth;
    at = (n * q[1] + t) * q[2] + head * depth;
    value_shift = (op.first_head(2) - op.first_head(1)) * depth;
    Numbers scores;
    for (int64_t s = 0; s < (op.causal ? t + length - q[1] + 1 : length); ++s) {
      keys.push_back((n * length + s) * key_stride + (op.first_head(1) + head / op.group) * depth);
      kept.push_back(dropout_at(node, op, n, (head * q[1] + t) * length + s));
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

}  // namespace

template <>
void ReferenceNode::compute(const Attention& op) const {
  const Numbers& v = in(op.sources() - 1);
  for (int64_t index = 0; index < std::ssize(out(1)) / 2; ++index) {
    const Query query(*this, op, 0, index);
    out(1)[2 * index] = query.largest;
    out(1)[2 * index + 1] = query.sum;
    for (size_t s = 0; s < query.keys.size(); ++s) {
      query.add(&out(0)[query.place], query.weights[s] * query.kept[s],
                &v[query.keys[s] + query.value_shift]);
    }
  }
}

template <>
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
      const double dweight = query.kept[s] * query.dot(dy, &in(first + v)[value]);
      const double dscore = op.attention.scale * query.weights[s] * (dweight - expected);
      query.add(&out(0)[query.at], dscore, &in(first + k)[key]);
      query.add(&out(k)[key], dscore, &in(first)[query.at]);
      query.add(&out(v)[value], query.weights[s] * query.kept[s], dy);
    }
  }
}

}  // namespace lockstep
