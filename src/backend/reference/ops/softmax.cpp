#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/reference/node.hpp"

namespace lockstep {
namespace {

double target_share(double smoothing, int64_t classes, int64_t k, double label) {
  return smoothing / double(classes) + (double(k) == label ? 1 - smoothing : 0);
}

}  // namespace

template <>
void ReferenceNode::compute(const Softmax& op) const {
  const int64_t width = out_shape().back();
  for (int64_t row = 0; row < out_size() / width; ++row) {
    const Numbers logs = log_softmax(in(0), row, width);
    for (int64_t c = 0; c < width; ++c) {
      out(0)[row * width + c] = op.logarithm ? logs[c] : std::exp(logs[c]);
    }
  }
}

template <>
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

template <>
void ReferenceNode::compute(const CrossEntropy& op) const {
  const int64_t classes = in_shape(0)[1];
  for (int64_t n = 0; n < out_size(); ++n) {
    const double label = in(1)[n];
    const Numbers logs = log_softmax(in(0), n, classes);
    out(4)[2 * n] = *std::max_element(&in(0)[n * classes], &in(0)[n * classes] + classes);
    out(4)[2 * n + 1] = std::exp(-*std::max_element(logs.begin(), logs.end()));
    if (label < 0) {
      continue;
    }
    out(3)[n] = -logs.at(static_cast<size_t>(label));
    for (int64_t k = 0; k < classes; ++k) {
      out(0)[n] -= target_share(op.smoothing, classes, k, label) * logs[k];
    }
    out(1)[n] = double(std::max_element(logs.begin(), logs.end()) - logs.begin()) == label;
    out(2)[n] = 1;
  }
}

template <>
void ReferenceNode::compute(const CrossEntropyGrad& op) const {
  const int64_t classes = out_shape()[1];
  for (int64_t n = 0; n < out_shape()[0]; ++n) {
    const Numbers logs = log_softmax(in(1), n, classes);
    for (int64_t k = 0; k < classes && in(2)[n] >= 0; ++k) {
      const double target = target_share(op.smoothing, classes, k, in(2)[n]);
      out(0)[n * classes + k] = in(0)[n] * (std::exp(logs[k]) - target);
    }
  }
}

}  // namespace lockstep
