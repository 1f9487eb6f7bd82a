// Convolutions along one to three axes. The kernels have two: a sequence is a map of one row, and a
// volume is a batch of planes whose channels hold the taps along the depth.

#include <algorithm>

#include "import/aten/layer_ops.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

// The three passes of one convolution. A transposed convolution is the gradient of the input.
class ConvPasses {
 public:
  // The arguments from `options` on are stride, padding, dilation, transposed, output_padding and
  // groups.
  ConvPasses(Call& c, Shape input, Proxy weights, size_t options)
      : c_(c), weights_(std::move(weights)), input_(std::move(input)) {
    const int axes = weights_.rank() - 2;
    op_.groups = c.integer(options + 5);
    if (axes < 1 || axes > 3 || std::ssize(input_) != axes + 2 || weights_.size() == 0 ||
        op_.groups < 1 || weights_.shape[0] % op_.groups != 0 ||
        input_[1] != weights_.shape[1] * op_.groups) {
      refuse("weights of {} in {} groups do not fit maps of {}", shape_text(weights_.shape),
             op_.groups, shape_text(input_));
    }
    const Ints strides = per_spatial_axis(c, options, axes, 1);
    const Ints paddings = per_spatial_axis(c, options + 1, axes, 0);
    const Ints dilations = per_spatial_axis(c, options + 2, axes, 1);
    output_ = {input_[0], weights_.shape[0]};
    for (int i = 0; i < axes; ++i) {
      WindowDim window = {weights_.shape[2 + i], strides[i], paddings[i], dilations[i]};
      output_.push_back(window.outputs(input_[2 + i]));
      // The kernels' windows must touch the input.
      margins_.push_back(window.padding < reach_of(window) ? 0 : std::exchange(window.padding, 0));
      input_[2 + i] += 2 * margins_[i];
      (i == axes - 1 ? op_.window.columns : (i == axes - 2 ? op_.window.rows : depth_)) = window;
    }
    check_shape(input_);
    check_shape(output_);
    if (element_count(output_) == 0) {
      refuse("its window is larger than its input, {}", shape_text(input_));
    }
  }

  Proxy forward(const Proxy& x, const Proxy& bias) {
    const Proxy y = c_.apply(op_, {planes_of_x(x), filters_for_x()});
    return from_planes(c_.add(y, along_channels(c_, bias)), output_);
  }

  Proxy input_gradient(const Proxy& dy) {
    Proxy dx;
    if (!is_volume()) {
      const Shape maps = planes_shape(input_);
      dx =
          from_planes(c_.apply(ConvInputGrad{op_, maps}, {planes_of(dy), filters_for_x()}), input_);
    } else if (depth_.stride == 1) {
      dx = gathered_along_depth(fitted(dy));
    } else {
      dx = spread_along_depth(dy);
    }
    for (int i = 0; i < std::ssize(margins_); ++i) {
      dx = sliced(dx, 2 + i, margins_[i], input_[2 + i] - 2 * margins_[i]);
    }
    return dx;
  }

  Proxy weight_gradient(const Proxy& x, const Proxy& dy) {
    const Shape& shape = weights_.shape;
    if (unfolded_dy_.defined()) {
      const Proxy planes = regroup_pixels(c_, with_margins(x), planes_shape(input_));
      const Proxy dw = c_.apply(ConvWeightGrad{op_}, {planes, unfolded_dy_});
      const Shape by_tap = {op_.groups, depth_.size, shape[0] / op_.groups, shape[1], -1};
      return movedim(c_.reshape(dw, by_tap), 1, 3);
    }
    const Proxy planes = planes_of_x(x);
    const Proxy dw = c_.apply(ConvWeightGrad{op_}, {planes, planes_of(dy)});
    return movedim(c_.reshape(dw, {shape[0], depth_.size, shape[1], -1}), 1, 2);
  }

  // {N * depth, C, height, width}
  static Shape planes_shape(const Shape& x) {
    const size_t rank = x.size();
    return {rank == 5 ? x[0] * x[2] : x[0], x[1], rank > 3 ? x[rank - 2] : 1, x.back()};
  }

  Proxy as_planes(const Proxy& x) {
    return is_volume() ? regroup_pixels(c_, x, planes_shape(x.shape)) : as_feature_maps(c_, x);
  }

  Proxy from_planes(const Proxy& planes, const Shape& shape) {
    return is_volume() ? regroup_pixels(c_, planes, shape) : c_.reshape(planes, shape);
  }

  // An output_padding as large as the stride adds outputs that the transposed convolution lacks.
  Proxy resized(Proxy y, const Shape& shape) {
    if (y.rank() != std::ssize(shape) || y.shape[0] != shape[0] || y.shape[1] != shape[1]) {
      refuse("it has maps of {} in place of {}", shape_text(y.shape), shape_text(shape));
    }
    for (int axis = 2; axis < y.rank(); ++axis) {
      y = c_.pad(y, axis, 0, shape[axis] - y.shape[axis], scalar(0));
    }
    return y;
  }

 private:
  bool is_volume() const { return input_.size() == 5; }
  Proxy fitted(const Proxy& dy) { return resized(dy, output_); }
  Proxy planes_of(const Proxy& dy) { return as_planes(fitted(dy)); }

  Proxy with_margins(Proxy x) {
    for (int i = 0; i < std::ssize(margins_); ++i) {
      x = c_.pad(x, 2 + i, margins_[i], margins_[i], scalar(0));
    }
    return x;
  }

  Proxy planes_of_x(const Proxy& x) {
    if (!planes_of_x_.defined()) {
      const Proxy padded = with_margins(x);
      planes_of_x_ = is_volume() ? unfolded(padded, depth_.padding, output_[2], 1)
                                 : as_feature_maps(c_, padded);
    }
    return planes_of_x_;
  }

  // {K, depth taps * C / groups, R, S}
  Proxy filters_for_x() {
    const Shape shape = {weights_.shape[0], -1, op_.window.rows.size, op_.window.columns.size};
    return c_.reshape(is_volume() ? movedim(weights_, 2, 1) : weights_, shape);
  }

  // A plane for each of `count` windows along the depth. Its channels are {groups, taps, C /
  // groups}, with the taps reversed if `direction` is -1.
  Proxy unfolded(const Proxy& x, int64_t before, int64_t count, int64_t direction) {
    const Shape& shape = x.shape;
    const int64_t after = (count - 1) * depth_.stride + reach_of(depth_) - before - shape[2];
    const Proxy voxels = c_.reshape(channels_to_end(c_, x),
                                    {shape[0], shape[2], -1, op_.groups, shape[1] / op_.groups});
    const Proxy padded = c_.pad(voxels, 1, before, std::max<int64_t>(after, 0), scalar(0));
    Shape extents = with_extent(padded.shape, 1, count);
    Strides strides = with_extent(padded.strides, 1, padded.strides[1] * depth_.stride);
    extents.insert(extents.begin() + 4, depth_.size);
    strides.insert(strides.begin() + 4, padded.strides[1] * depth_.dilation);
    const Proxy taps = sliced(view(padded, extents, strides, padded.first), 4,
                              direction < 0 ? depth_.size - 1 : 0, depth_.size, direction);
    return movedim(c_.reshape(taps, {shape[0] * count, shape[3], shape[4], -1}), 3, 1);
  }

  // With a stride of 1, each plane of dx comes from one window of dy's planes.
  Proxy gathered_along_depth(const Proxy& dy) {
    unfolded_dy_ = unfolded(dy, reach_of(depth_) - 1 - depth_.padding, input_[2], -1);
    const Shape& shape = weights_.shape;
    const Proxy by_tap = movedim(
        c_.reshape(weights_, {op_.groups, shape[0] / op_.groups, shape[1], shape[2], -1}), 3, 1);
    const Proxy filters = c_.reshape(by_tap, {-1, shape[1], shape[3], shape[4]});
    const ConvInputGrad op = {op_, planes_shape(input_)};
    return from_planes(c_.apply(op, {unfolded_dy_, filters}), input_);
  }

  // The gradient of the unfolded x, with each tap added to the plane that it came from.
  Proxy spread_along_depth(const Proxy& dy) {
    const int64_t samples = input_[0];
    const int64_t windows = output_[2];
    const Shape unfolded_x = {samples * windows, input_[1] * depth_.size, input_[3], input_[4]};
    check_shape(unfolded_x);
    const Proxy planes = planes_of(dy);
    const Proxy parts = c_.apply(ConvInputGrad{op_, unfolded_x}, {planes, filters_for_x()});
    const Shape by_tap = {samples, windows, -1, op_.groups, depth_.size, weights_.shape[1]};
    const Proxy taps = movedim(c_.reshape(channels_to_end(c_, parts), by_tap), 4, 2);
    const int64_t plane = input_[1] * input_[3] * input_[4];
    const Shape padded = {samples, input_[2] + 2 * depth_.padding, plane};
    check_shape(padded);
    // So many consecutive taps never fall on one plane.
    const int64_t apart = depth_.dilation == 1 ? depth_.stride : 1;
    Proxy sum = scalar(0);
    for (int64_t first = 0; first < depth_.size; first += apart) {
      const int64_t count = std::min(apart, depth_.size - first);
      const View places = {{samples, windows, count, plane},
                           {padded[1] * plane, depth_.stride * plane, depth_.dilation * plane, 1},
                           first * depth_.dilation * plane};
      const Proxy some = c_.reshape(sliced(taps, 2, first, count), places.shape);
      const bool fills = some.size() == element_count(padded);
      sum = c_.add(fills ? c_.reshape(some, padded) : c_.apply(ViewGrad{places, padded}, {some}),
                   sum);
    }
    const Proxy inner = sliced(sum, 1, depth_.padding, input_[2]);
    return movedim(c_.reshape(inner, {samples, input_[2], input_[3], input_[4], -1}), 4, 1);
  }

  Call& c_;
  Proxy weights_;
  Shape input_;  // with the margins
  Shape output_;
  Ints margins_;  // by spatial axis, the padding that is added before the kernel runs
  Conv op_;
  WindowDim depth_;
  Proxy planes_of_x_;
  Proxy unfolded_dy_;  // if the input's gradient made it, the weights' gradient reads it too
};

// (input, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
Results convolve(Call& c) {
  const Proxy x = c.cast(c.tensor(0), DType::f32);
  const Proxy weights = c.cast(c.tensor(1), DType::f32);
  const Proxy bias = c.has(2) ? c.tensor(2) : scalar(0);
  if (!is_float(c.dtype())) {
    refuse("it convolves integers; cast them to floats first");
  }
  if (!c.flag(6)) {
    return ConvPasses(c, x.shape, weights, 3).forward(x, bias);
  }
  ConvPasses passes(c, c.shape(), weights, 3);
  const Proxy y = passes.input_gradient(x);
  return passes.from_planes(c.add(passes.as_planes(y), along_channels(c, bias)), y.shape);
}

// (grad_output, input, weight, bias_sizes, and the options of convolution)
Results convolve_backward(Call& c) {
  const Proxy dy = c.tensor(0);
  const Proxy x = c.tensor(1);
  if (dy.size() == 0 || x.size() == 0) {
    return zero_results(c);
  }
  const bool is_transposed = c.flag(7);
  ConvPasses passes(c, is_transposed ? dy.shape : x.shape, c.tensor(2), 4);
  Results gradients(3);
  if (c.wants(0)) {
    gradients[0] = is_transposed ? passes.resized(passes.forward(dy, scalar(0)), x.shape)
                                 : passes.input_gradient(dy);
  }
  if (c.wants(1)) {
    gradients[1] = is_transposed ? passes.weight_gradient(dy, x) : passes.weight_gradient(x, dy);
  }
  if (c.wants(2)) {
    gradients[2] = dy.rank() == 5 ? c.sum(channels_to_end(c, dy), {0, 1, 2, 3})
                                  : sum_per_channel(c, as_feature_maps(c, dy));
  }
  return gradients;
}

}  // namespace

Lowerings conv_lowerings() {
  return {{"convolution.default", convolve}, {"convolution_backward.default", convolve_backward}};
}

}  // namespace lockstep::aten
