#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/reference/node.hpp"

namespace lockstep {
namespace {

double target_share(double smoothing, int64_t classes, int64_t k, double label) {
  return smoothing / double(classes) + (double(k) == label ? 1 - smoothing : 0);
}

// Row n of {N, columns}, without the padding.
Numbers logits_of(const Numbers& all, int64_t n, int64_t columns, int64_t padding) {
  return {all.begin() + n * columns, all.begin() + (n + 1) * columns - padding};
}

void write_logit_gradients(const Numbers& logs, double label, double smoothing, double dloss,
                           double* row) {
  for (int64_t k = 0; k < std::ssize(logs) && label >= 0; ++k) {
    row[k] = dloss * (std::exp(logs[k]) - target_share(smoothing, std::ssize(logs), k, label));
  }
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
  const int64_t columns = in_shape(0)[1];
  const int64_t classes = columns - op.padding;
  for (int64_t n = 0; n < out_size(); ++n) {
    const double label = in(1)[n];
    const Numbers logits = logits_of(in(0), n, columns, op.padding);
    const Numbers logs = log_softmax(logits, 0, classes);
    if (op.gives_gradient) {
      write_logit_gradients(logs, label, op.smoothing, constants.loss_seed, &out(5)[n * columns]);
    }
    out(4)[2 * n] = *std::max_element(logits.begin(), logits.end());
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
  const int64_t columns = out_shape()[1];
  for (int64_t n = 0; n < out_shape()[0]; ++n) {
    const Numbers logs =
        log_softmax(logits_of(in(1), n, columns, op.padding), 0, columns - op.padding);
    write_logit_gradients(logs, in(2)[n], op.smoothing, in(0)[n], &out(0)[n * columns]);
  }
}

}  // namespace lockstep
