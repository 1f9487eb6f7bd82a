#include "lockstep/backend/reference/reference.hpp"

#include <algorithm>
#include <cmath>

#include "backend/reference/node.hpp"
#include "lockstep/backend/op_math.hpp"

namespace lockstep {
namespace {

// Calls visit(input index, weight index, output index) for each product of a convolution.
template <class Visit>
void for_each_product(const Conv& op, const Shape& x, const Shape& weights, const Shape& y,
                      Visit visit) {
  const int64_t filter_size = weights[1] * weights[2] * weights[3];
  for (int64_t at = 0; at < element_count(y); ++at) {
    const int64_t n = at / (y[1] * y[2] * y[3]);
    const int64_t k = at / (y[2] * y[3]) % y[1];
    const int64_t first_channel = k / (y[1] / op.groups) * weights[1];
    for (int64_t r = 0; r < weights[2]; ++r) {
      for (int64_t s = 0; s < weights[3]; ++s) {
        const int64_t h = op.window.rows.input_at(at / y[3] % y[2], r);
        const int64_t w = op.window.columns.input_at(at % y[3], s);
        if (h < 0 || h >= x[2] || w < 0 || w >= x[3]) {
          continue;
        }
        for (int64_t c = 0; c < weights[1]; ++c) {
          visit(((n * x[1] + first_channel + c) * x[2] + h) * x[3] + w,
                k * filter_size + (c * weights[2] + r) * weights[3] + s, at);
        }
      }
    }
  }
}

// The input index of one tap of a pool's output, or -1 in the padding.
int64_t pool_tap(const Window& window, const Shape& x, const Shape& y, int64_t at, int64_t tap) {
  const int64_t h = window.rows.input_at(at / y[3] % y[2], tap / window.columns.size);
  const int64_t w = window.columns.input_at(at % y[3], tap % window.columns.size);
  const bool inside = h >= 0 && h < x[2] && w >= 0 && w < x[3];
  return inside ? (at / (y[2] * y[3]) * x[2] + h) * x[3] + w : -1;
}

int64_t channel_of(const Shape& x, int64_t at) {
  return at / (element_count(x) / (x[0] * x[1])) % x[1];
}

double target_share(double smoothing, int64_t classes, int64_t k, double label) {
  return smoothing / double(classes) + (double(k) == label ? 1 - smoothing : 0);
}

struct Reference : ReferenceNode {
  template <class Other>
  void operator()(const Other& op) const {
    compute(op);
  }

  void operator()(const MatMul& op) const {
    const int64_t rows = out_shape()[out_shape().size() - 2];
    const int64_t columns = out_shape().back();
    const int64_t inner = std::ssize(in(0)) * columns / out_size();
    for (int64_t at = 0; at < out_size(); ++at) {
      const int64_t m = at / columns % rows;
      const int64_t n = at % columns;
      const double* a = &in(0)[at / (rows * columns) * rows * inner];
      const double* b = &in(1)[at / (rows * columns) * inner * columns];
      for (int64_t k = 0; k < inner; ++k) {
        out(0)[at] += a[op.transpose_a ? k * rows + m : m * inner + k] *
                      b[op.transpose_b ? n * inner + k : k * columns + n];
      }
    }
  }

  void operator()(const Conv& op) const {
    for_each_product(op, in_shape(0), in_shape(1), out_shape(),
                     [&](int64_t x, int64_t w, int64_t y) { out(0)[y] += in(0)[x] * in(1)[w]; });
  }

  void operator()(const ConvInputGrad& op) const {
    for_each_product(op.conv, out_shape(), in_shape(1), in_shape(0),
                     [&](int64_t x, int64_t w, int64_t y) { out(0)[x] += in(0)[y] * in(1)[w]; });
  }

  void operator()(const ConvWeightGrad& op) const {
    for_each_product(op.conv, in_shape(0), out_shape(), in_shape(1),
                     [&](int64_t x, int64_t w, int64_t y) { out(0)[w] += in(0)[x] * in(1)[y]; });
  }

  void operator()(const MaxPool& op) const {
    for (int64_t at = 0; at < out_size(); ++at) {
      bool first = true;
      for (int64_t tap = 0; tap < op.window.rows.size * op.window.columns.size; ++tap) {
        const int64_t index = pool_tap(op.window, in_shape(0), out_shape(), at, tap);
        if (index >= 0 && (first || beats(in(0)[index], out(0)[at]))) {
          out(0)[at] = in(0)[index];
          out(1)[at] = double(tap);
          first = false;
        }
      }
    }
  }

  void operator()(const MaxPoolGrad& op) const {
    for (int64_t at = 0; at < std::ssize(in(0)); ++at) {
      out(0)[pool_tap(op.window, op.input, in_shape(0), at, int64_t(in(1)[at]))] += in(0)[at];
    }
  }

  void operator()(const BatchNorm& op) const {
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

  void operator()(const BatchNormGrad& op) const {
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
      out(0)[at] =
          in(2)[c] / deviation(c) * (dy[at] - (dbias[c] + unit(at, c) * dweight[c]) / count);
    }
  }

  void operator()(const CrossEntropy& op) const {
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

  void operator()(const CrossEntropyGrad& op) const {
    const int64_t classes = out_shape()[1];
    for (int64_t n = 0; n < out_shape()[0]; ++n) {
      const Numbers logs = log_softmax(in(1), n, classes);
      for (int64_t k = 0; k < classes && in(2)[n] >= 0; ++k) {
        const double target = target_share(op.smoothing, classes, k, in(2)[n]);
        out(0)[n * classes + k] = in(0)[n] * (std::exp(logs[k]) - target);
      }
    }
  }

  void operator()(const Elementwise& op) const {
    for (int64_t at = 0; at < out_size(); ++at) {
      double arguments[2] = {};
      for (int i = 0; i < std::ssize(node.inputs); ++i) {
        arguments[i] = in(i)[broadcast_index(in_shape(i), out_shape(), at)];
      }
      const auto apply = [&](auto function) { return function(arguments[0], arguments[1]); };
      out(0)[at] = visit_function(op, apply);
    }
  }

  void operator()(const Sum& /*op*/) const {
    for (int64_t at = 0; at < std::ssize(in(0)); ++at) {
      out(0)[broadcast_index(out_shape(), in_shape(0), at)] += in(0)[at];
    }
  }

  void operator()(const DropoutMask& op) const {
    const int64_t elements = out_size() / op.shape[0];
    for (int64_t at = 0; at < out_size(); ++at) {
      const int64_t element = at % elements;
      const RandomWords words =
          random_words(op.key, constants.step, span.position + at / elements, element / 4);
      const bool dropped = unit_float(words.word[element % 4]) < op.probability;
      out(0)[at] = dropped ? 0 : 1 / (1 - double(op.probability));
    }
  }

  void operator()(const LossSeed& /*op*/) const { out(0).assign(out_size(), constants.loss_seed); }
  void operator()(const Scheduled& op) const { out(0)[0] = op.at(constants.step); }
  void operator()(const Literal& op) const { out(0) = widened(*op.tensor); }
  void operator()(const Reshape& /*op*/) const { out(0) = in(0); }
  void operator()(const Relayout& /*op*/) const { out(0) = in(0); }
  void operator()(const AddGradient& /*op*/) const {}
  void operator()(const AddTotal& /*op*/) const {}
  void operator()(const AddMoments& /*op*/) const {}
};

}  // namespace

// The index in `from` of the element that is broadcast to index `at` of `to`.
int64_t broadcast_index(const Shape& from, const Shape& to, int64_t at) {
  int64_t index = 0;
  int64_t stride = 1;
  for (size_t back = 1; back <= from.size(); ++back) {
    const int64_t extent = to[to.size() - back];
    index += at % extent % from[from.size() - back] * stride;
    stride *= from[from.size() - back];
    at /= extent;
  }
  return index;
}

Numbers log_softmax(const Numbers& logits, int64_t row, int64_t classes) {
  Numbers logs(logits.begin() + row * classes, logits.begin() + (row + 1) * classes);
  const double largest = *std::max_element(logs.begin(), logs.end());
  double sum = 0;
  for (const double logit : logs) {
    sum += std::exp(logit - largest);
  }
  for (double& logit : logs) {
    logit -= largest + std::log(sum);
  }
  return logs;
}

std::vector<double> widened(const Tensor& tensor) {
  if (tensor.dtype == DType::i32) {
    return {tensor.as<int32_t>().begin(), tensor.as<int32_t>().end()};
  }
  return {tensor.as<float>().begin(), tensor.as<float>().end()};
}

ReferenceValues reference_leaves(const Graph& graph, const ModelState& state, const Grain& grain) {
  ReferenceValues values(graph.values.size());
  for (size_t id = 0; id < values.size(); ++id) {
    const Value& value = graph.values[id];
    if (value.region != Region::arena) {
      const auto& flat = value.region == Region::parameters ? state.parameters : state.buffers;
      const auto first = flat.begin() + value.offset;
      values[id].assign(first, first + element_count(value.shape));
    }
  }
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    values[graph.inputs[i]] = widened(grain.inputs.at(i));
  }
  return values;
}

void run_reference(const Graph& graph, const StepConstants& constants, const GrainSpan& span,
                   ReferenceValues& values) {
  for (const Node& node : graph.nodes) {
    for (const ValueId id : node.outputs) {
      values[id].assign(element_count(graph.shape(id)), 0);
    }
    std::visit(Reference{{graph, node, constants, span, values}}, node.op);
  }
}

}  // namespace lockstep
