#include "lockstep/graph/ops/conv.hpp"

#include "lockstep/graph/builder.hpp"

namespace lockstep {
namespace {

Shape window_output(const Inputs& in, const Window& window, const Shape& x) {
  in.require(x.size() == 4, "feature maps (samples x channels x height x width)");
  Shape y = {x[0], x[1], window.rows.outputs(x[2]), window.columns.outputs(x[3])};
  in.require(y[2] > 0 && y[3] > 0, "feature maps as large as its window");
  return y;
}

Shape conv_output(const Inputs& in, const Conv& op, const Shape& x, const Shape& weights) {
  in.require(weights.size() == 4 && weights[2] == op.window.rows.size &&
                 weights[3] == op.window.columns.size,
             "weights of its window's size");
  Shape y = window_output(in, op.window, x);
  in.require(x[1] == weights[1] * op.groups && weights[0] % op.groups == 0,
             "as many channels as its weights have");
  y[1] = weights[0];
  return y;
}

// Each element of y is the dot product of one filter with a patch of x.
double conv_flops(const Shape& y, const Shape& weights) {
  return 2 * static_cast<double>(element_count(y)) * weights[1] * weights[2] * weights[3];
}

}  // namespace

bool Conv::is_pointwise() const {
  const auto is_one_pixel = [](const WindowDim& dim) {
    return dim.size == 1 && dim.stride == 1 && dim.padding == 0;
  };
  return groups == 1 && is_one_pixel(window.rows) && is_one_pixel(window.columns);
}

OpFacts Conv::facts(Inputs& in) const {
  const Shape y = conv_output(in, *this, in[0], in[1]);
  const double flops = conv_flops(y, in[1]);
  return {
      {{y}}, {Autocast::half, {0, 1}}, Needs::channels_last_but_filter, Samples::separate, flops};
}

ValueId Conv::vjp(BackwardBuilder& b, int i) const {
  return i == 0 ? b.apply(ConvInputGrad{*this, b.shape(b.in(0))}, {b.dy, b.in(1)})
                : b.apply(ConvWeightGrad{*this}, {b.in(0), b.dy});
}

OpFacts ConvInputGrad::facts(Inputs& in) const {
  in.require(conv_output(in, conv, input, in[1]) == in[0],
             "a result that its convolution takes back to its input");
  const Autocast autocast = {Autocast::half, {0, 1}};
  const double flops = conv_flops(in[0], in[1]);
  return {{{input}}, autocast, Needs::channels_last_but_filter, Samples::separate, flops};
}

ValueId ConvInputGrad::vjp(BackwardBuilder& b, int i) const {
  return i == 0 ? b.apply(conv, {b.dy, b.in(1)}) : b.apply(ConvWeightGrad{conv}, {b.dy, b.in(0)});
}

OpFacts ConvWeightGrad::facts(Inputs& in) const {
  const Shape weights = {in[1][1], in[0][1] / conv.groups, conv.window.rows.size,
                         conv.window.columns.size};
  const Autocast fp32_result = {Autocast::half, {0, 1}, {}};
  const double flops = conv_flops(in[1], weights);
  return {{{weights}}, fp32_result, Needs::channels_last_inputs, Samples::mixed, flops};
}

OpFacts MaxPool::facts(Inputs& in) const {
  for (const WindowDim& dim : {window.rows, window.columns}) {
    in.require(2 * dim.padding <= dim.size && (dim.dilation == 1 || dim.padding == 0),
               "a window that never lies wholly in the padding");
  }
  const Shape y = window_output(in, window, in[0]);
  const Autocast like_x = {Autocast::follow, {0}};
  return {{{y}, {y, DType::i32}}, like_x, Needs::channels_last, Samples::separate, 0};
}

ValueId MaxPool::vjp(BackwardBuilder& b, int /*i*/) const {
  return b.apply(MaxPoolGrad{window, b.shape(b.in(0))}, {b.dy, b.out(1)});
}

OpFacts MaxPoolGrad::facts(Inputs& in) const {
  in.require_indices(1);
  return {{{input}}, {Autocast::follow, {0}}, Needs::channels_last, Samples::separate, 0};
}

}  // namespace lockstep
