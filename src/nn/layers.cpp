// The layers of Net, and the initialisers of their tensors.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "lockstep/core/elementary.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/nn/net.hpp"

namespace lockstep {
namespace {

// PyTorch's default for linear layers and convolutions.
WeightInit or_default_init(const WeightInit& init, int64_t fan_in) {
  return init ? init : uniform_init(static_cast<float>(1 / std::sqrt(static_cast<double>(fan_in))));
}

// {C} -> {C, 1, ...}, to broadcast along the channels of x.
ValueId by_channel(Net& net, ValueId values, ValueId x) {
  Shape column(net.shape(x).size() - 1, 1);
  column[0] = -1;
  return net.reshape(values, column);
}

// The rest of a linear layer or a convolution, whose product is y {N, C, ...}.
ValueId add_bias_and_stats(Net& net, const std::string& name, ValueId y, ValueId weight,
                           const LayerOptions& options, int64_t fan_in) {
  bool is_trained = net.is_trained(weight);
  if (options.bias) {
    const ValueId bias = net.parameter(name + ".bias", {net.shape(y)[1]},
                                       or_default_init(options.bias_init, fan_in));
    y = net.add(y, by_channel(net, bias, y));
    is_trained = is_trained || net.is_trained(bias);
  }
  if (is_trained) {
    net.record_stats(name, {y});
  }
  return y;
}

// Where a batch norm's moments are summed. The first call for a running mean reserves the totals.
int64_t first_moment_total(Net& net, const NormTensors& tensors, double momentum) {
  std::vector<RunningMoments>& all = net.spec.moments;
  const int64_t mean = net.graph.first_float(tensors.mean);
  const int64_t channels = net.shape(tensors.mean)[0];
  const auto found = std::ranges::find(all, mean, &RunningMoments::mean_offset);
  if (found != all.end()) {
    return found->first_total;
  }
  all.push_back(
      {mean, net.graph.first_float(tensors.variance), channels, net.spec.totals, momentum});
  net.spec.totals += moment_totals(channels);
  return all.back().first_total;
}

}  // namespace

WeightInit constant_init(float value) {
  return [value](std::span<float> values, uint64_t /*key*/) { std::ranges::fill(values, value); };
}

WeightInit uniform_init(float bound) {
  return [bound](std::span<float> values, uint64_t key) {
    RandomSequence random(key);
    std::ranges::generate(values, [&] { return random.uniform(-bound, bound); });
  };
}

// The Box-Muller transform, which makes two values from two random words.
WeightInit normal_init(double stddev) {
  return [stddev](std::span<float> values, uint64_t key) {
    RandomSequence random(key);
    for (size_t i = 0; i < values.size(); i += 2) {
      const double radius =
          stddev * std::sqrt(-2 * elementary::log((random.word() + 0.5) * 0x1p-32));
      const double angle = 2 * std::numbers::pi * random.word() * 0x1p-32;
      values[i] = static_cast<float>(radius * elementary::cos(angle));
      if (i + 1 < values.size()) {
        values[i + 1] = static_cast<float>(radius * elementary::sin(angle));
      }
    }
  };
}

ValueId Net::linear(const std::string& name, ValueId x, int64_t outputs,
                    const LayerOptions& options) {
  layer = name;
  const int64_t inputs = shape(x).back();
  const Shape weight_shape = options.transposed ? Shape{inputs, outputs} : Shape{outputs, inputs};
  const ValueId weight =
      parameter(name + ".weight", weight_shape, or_default_init(options.weight_init, inputs));
  // x is flattened to rows first, so that the bias directly follows the product and can be fused.
  ValueId y = times_matrix(reshape(x, {-1, inputs}), weight, !options.transposed);
  y = add_bias_and_stats(*this, name, y, weight, options, inputs);
  Shape result = shape(x);
  result.back() = outputs;
  return reshape(y, result);
}

ValueId Net::head(const std::string& name, ValueId x) {
  traits.head = name + ".";
  const ValueId y = linear(name, x, element_count(shapes.output));
  return reshape(y, batched(shape(x)[0], shapes.output));
}

ValueId Net::conv(const std::string& name, ValueId x, int64_t filters, const WindowDim& window,
                  const LayerOptions& options) {
  layer = name;
  const Shape filter = {shape(x).at(1) / options.groups, window.size, window.size};
  const int64_t fan_in = element_count(filter);
  const ValueId weight = parameter(name + ".weight", batched(filters, filter),
                                   or_default_init(options.weight_init, fan_in));
  const ValueId y = apply(Conv{{window, window}, options.groups}, {x, weight});
  return add_bias_and_stats(*this, name, y, weight, options, fan_in);
}

ValueId Net::batch_norm(const std::string& name, ValueId x, const NormOptions& options) {
  const Shape channels = {shape(x).at(1)};
  const NormTensors own = {parameter(name + ".weight", channels, constant_init(1)),
                           parameter(name + ".bias", channels, constant_init(0)),
                           buffer(name + ".running_mean", channels, constant_init(0)),
                           buffer(name + ".running_var", channels, constant_init(1))};
  const std::string counter = name + ".num_batches_tracked";
  if (std::ranges::count(spec.step_counters, counter) == 0) {
    spec.step_counters.push_back(counter);
  }
  return batch_norm(name, x, own, options);
}

ValueId Net::batch_norm(const std::string& name, ValueId x, const NormTensors& own,
                        const NormOptions& options) {
  layer = name;
  // Calibration must compute the same activations as the first training step.
  const bool uses_grain_moments = training() || mode == Mode::calibrate;
  if (uses_grain_moments && graph.values[own.weight].region != Region::buffers) {
    const std::vector<ValueId> out =
        add_node(BatchNorm{options.epsilon}, {x, own.weight, own.bias});
    track_moments(own, options.momentum, out[1], out[2], element_count(shape(x)) / shape(x)[1]);
    record_stats(name, {x, own.weight, own.bias, out[1], out[2]}, options.epsilon);
    return out[0];
  }
  const ValueId factor = multiply(own.weight, map(InverseSqrt{options.epsilon}, own.variance));
  const ValueId offset = subtract(own.bias, multiply(own.mean, factor));
  const ValueId scaled = multiply(x, by_channel(*this, factor, x));
  const ValueId y = add(scaled, by_channel(*this, offset, x));
  if (is_trained(own.bias)) {
    record_stats(name, {y});
  }
  return y;
}

void Net::track_moments(const NormTensors& own, double momentum, ValueId mean, ValueId variance,
                        int64_t count) {
  add_node(AddMoments{first_moment_total(*this, own, momentum), count}, {mean, variance});
}

ValueId Net::layer_norm(const std::string& name, ValueId x, bool has_bias) {
  layer = name;
  const Shape width = {shape(x).back()};
  const ValueId weight = parameter(name + ".weight", width, constant_init(1));
  const ValueId bias =
      has_bias ? parameter(name + ".bias", width, constant_init(0)) : constant(0, width);
  const ValueId y = apply(LayerNorm{}, {x, weight, bias});
  if (is_trained(weight) || is_trained(bias)) {
    record_stats(name, {y});
  }
  return y;
}

ValueId Net::max_pool(const std::string& name, ValueId x, const WindowDim& window) {
  layer = name;
  return apply(MaxPool{{window, window}}, {x});
}

ValueId Net::dropout(const std::string& name, ValueId x, double probability) {
  if (!training() || probability == 0) {
    return x;
  }
  layer = name;
  const DropoutMask mask = {shape(x), static_cast<float>(probability),
                            random_key(model.recipe().seed, name)};
  return multiply(x, apply(mask, {}));
}

ValueId Net::flatten(ValueId x) {
  layer = "flatten";
  return reshape(x, {shape(x)[0], -1});
}

}  // namespace lockstep
