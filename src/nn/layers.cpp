#include <algorithm>

#include "lockstep/core/random.hpp"
#include "lockstep/nn/net.hpp"

namespace lockstep {
namespace {

Initial or_by_fan_in(const Initial& initial, int64_t fan_in) {
  return initial ? initial : by_fan_in(fan_in);
}

// {C} -> {C, 1, ...}, to broadcast along the channels of x.
ValueId by_channel(Net& net, ValueId values, ValueId x) {
  Shape column(net.shape(x).size() - 1, 1);
  column[0] = -1;
  return net.reshape(values, column);
}

int64_t first_moment_total(Net& net, const NormTensors& tensors, const NormOptions& options) {
  std::vector<RunningMoments>& all = net.spec.moments;
  const Value& mean = net.graph.values[tensors.mean];
  const auto found = std::ranges::find(all, mean.offset, &RunningMoments::mean_offset);
  if (found != all.end()) {
    return found->first_total;
  }
  all.push_back({mean.offset, net.graph.first_float(tensors.variance), mean.shape[0],
                 net.spec.totals, options.momentum});
  net.spec.totals += moment_totals(mean.shape[0]);
  return all.back().first_total;
}

}  // namespace

ValueId Net::linear(const std::string& name, ValueId x, int64_t outputs,
                    const LayerOptions& options) {
  layer = name;
  const int64_t inputs = shape(x).back();
  const ValueId weight =
      parameter(name + ".weight", {outputs, inputs}, or_by_fan_in(options.initial_weight, inputs));
  // On rows, so that the bias follows the product directly and can be folded into it.
  ValueId y = times_matrix(reshape(x, {-1, inputs}), weight, true);
  bool trained = is_trained(weight);
  if (options.bias) {
    const ValueId bias =
        parameter(name + ".bias", {outputs}, or_by_fan_in(options.initial_bias, inputs));
    y = add(y, bias);
    trained = trained || is_trained(bias);
  }
  if (trained) {
    record_stats(name, {y});
  }
  Shape result = shape(x);
  result.back() = outputs;
  return reshape(y, result);
}

ValueId Net::head(const std::string& name, ValueId x) {
  traits.head = name + ".";
  const ValueId y = linear(name, x, element_count(shapes.output));
  return reshape(y, batched(shape(x)[0], shapes.output));
}

ValueId Net::conv(const std::string& name, ValueId x, int64_t filters, const WindowDim& slide,
                  const LayerOptions& options) {
  layer = name;
  const Shape filter = {shape(x).at(1) / options.groups, slide.size, slide.size};
  const int64_t fan_in = element_count(filter);
  const ValueId weight = parameter(name + ".weight", batched(filters, filter),
                                   or_by_fan_in(options.initial_weight, fan_in));
  ValueId y = apply(Conv{{slide, slide}, options.groups}, {x, weight});
  bool trained = is_trained(weight);
  if (options.bias) {
    const ValueId bias =
        parameter(name + ".bias", {filters}, or_by_fan_in(options.initial_bias, fan_in));
    y = add(y, by_channel(*this, bias, y));
    trained = trained || is_trained(bias);
  }
  if (trained) {
    record_stats(name, {y});
  }
  return y;
}

ValueId Net::batch_norm(const std::string& name, ValueId x, const NormOptions& options) {
  const Shape channels = {shape(x).at(1)};
  const NormTensors own = {parameter(name + ".weight", channels, filled_with(1)),
                           parameter(name + ".bias", channels, filled_with(0)),
                           buffer(name + ".running_mean", channels, filled_with(0)),
                           buffer(name + ".running_var", channels, filled_with(1))};
  const std::string counter = name + ".num_batches_tracked";
  if (std::ranges::count(spec.step_counters, counter) == 0) {
    spec.step_counters.push_back(counter);
  }
  return batch_norm(name, x, own, options);
}

ValueId Net::batch_norm(const std::string& name, ValueId x, const NormTensors& own,
                        const NormOptions& options) {
  layer = name;
  // Calibration must see the values that the first step will.
  const bool uses_grain = training() || mode == Mode::calibrate;
  if (uses_grain && graph.values[own.weight].region != Region::buffers) {
    const std::vector<ValueId> out =
        add_node(BatchNorm{options.epsilon}, {x, own.weight, own.bias});
    add_node(
        AddMoments{first_moment_total(*this, own, options), element_count(shape(x)) / shape(x)[1]},
        {out[1], out[2]});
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

ValueId Net::layer_norm(const std::string& name, ValueId x, bool has_bias) {
  layer = name;
  const Shape width = {shape(x).back()};
  const ValueId weight = parameter(name + ".weight", width, filled_with(1));
  const ValueId bias =
      has_bias ? parameter(name + ".bias", width, filled_with(0)) : constant(0, width);
  const ValueId y = apply(LayerNorm{}, {x, weight, bias});
  if (is_trained(weight) || is_trained(bias)) {
    record_stats(name, {y});
  }
  return y;
}

ValueId Net::max_pool(const std::string& name, ValueId x, const WindowDim& slide) {
  layer = name;
  return apply(MaxPool{{slide, slide}}, {x});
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
