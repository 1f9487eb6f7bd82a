#include <cmath>
#include <numeric>

#include "backend/reference/node.hpp"

namespace lockstep {
namespace {

int64_t channel_of(const Shape& x, int64_t at) {
  return at / (element_count(x) / (x[0] * x[1])) % x[1];
}

}  // namespace

template <>
void ReferenceNode::compute(const BatchNorm& op) const {
  const Numbers& x = in(0);
  Numbers& mean = out(1);
  Numbers& variance = out(2);
  const double count = double(x.size()) / double(mean.size());
  for (int64_t at = 0; at < out_size(); ++at) {
    mean[channel_of(out_shape(), at)] += x[at] / count;
  }
  for (int64_t at = 0; at < out_size(); ++at) {
    const int64_t c = channel_of(out_shape(), at);
    variance[c] += (x[at] - mean[c]) * (x[at] - mean[c]) / count;
  }
  for (int64_t at = 0; at < out_size(); ++at) {
    const int64_t c = channel_of(out_shape(), at);
    out(0)[at] = (x[at] - mean[c]) / std::sqrt(variance[c] + op.epsilon) * in(1)[c] + in(2)[c];
  }
}

template <>
void ReferenceNode::compute(const BatchNormGrad& op) const {
  const Numbers& dy = in(0);
  Numbers& dweight = out(1);
  Numbers& dbias = out(2);
  const double count = double(dy.size()) / double(dweight.size());
  const auto deviation = [&](int64_t c) { return std::sqrt(in(5)[c] + op.norm.epsilon); };
  const auto unit = [&](int64_t at, int64_t c) { return (in(1)[at] - in(4)[c]) / deviation(c); };
  for (int64_t at = 0; at < out_size(); ++at) {
    const int64_t c = channel_of(out_shape(), at);
    dweight[c] += dy[at] * unit(at, c);
    dbias[c] += dy[at];
  }
  for (int64_t at = 0; at < out_size(); ++at) {
    const int64_t c = channel_of(out_shape(), at);
    out(0)[at] = in(2)[c] / deviation(c) * (dy[at] - (dbias[c] + unit(at, c) * dweight[c]) / count);
  }
}

template <>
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

template <>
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

}  // namespace lockstep
