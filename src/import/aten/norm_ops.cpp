// Batch, instance, group and layer norms. Beside the mean, PyTorch saves the inverse deviation.

#include "import/aten/layer_ops.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

// An optional weight, bias or statistic.
Proxy norm_vector(Call& c, size_t argument, int64_t size, double otherwise) {
  return c.has(argument) ? c.reshape(c.cast(c.tensor(argument), DType::f32), {size})
                         : broadcast(scalar(otherwise), {size});
}

Results all_proxies(const Call& c, const std::vector<ValueId>& values) {
  Results results;
  for (const ValueId id : values) {
    results.push_back(c.proxy(id));
  }
  return results;
}

// ---- Group and instance norms

// Normalises groups of channels within each sample. It uses only sums over the pixels and
// element-wise ops, because those leave feature maps channels-last.
class GroupNormaliser {
 public:
  GroupNormaliser(Call& c, const Proxy& x, int64_t groups)
      : c_(c), shape_(x.shape), groups_(groups) {
    if (groups < 1 || x.extent(1) % groups != 0 || x.size() == 0) {
      refuse("it cannot cut {} into {} groups", shape_text(x.shape), groups);
    }
    const int64_t per_group = x.size() / (x.shape[0] * groups);
    per_element_ = 1 / static_cast<double>(per_group);
    has_channels_at_end_ = x.rank() > 2 && c.before_copy(x).strides[1] == 1;
    x_ = arranged(x);
  }

  // The weight and the bias broadcast to {N, C}. Returns y, and the statistics {N, groups}.
  Results forward(const Proxy& weight, const Proxy& bias, double epsilon) {
    const Proxy mean = group_means(pixel_sums(x_));
    const Proxy centred = c_.subtract(x_, spread(for_channels(mean)));
    const Proxy variance = group_means(pixel_sums(c_.multiply(centred, centred)));
    const Proxy inverse = c_.map(InverseSqrt{static_cast<float>(epsilon)}, variance);
    const Proxy scaled = c_.multiply(centred, spread(c_.multiply(for_channels(inverse), weight)));
    const Proxy y = restored(c_.add(scaled, spread(bias)));
    return {y, mean, inverse};
  }

  // Returns dx, and each sample's share {N, C} of the weight's and the bias's gradients.
  Results backward(const Proxy& gradient, const Proxy& weight, const Proxy& mean,
                   const Proxy& inverse_deviation) {
    const Proxy dy = arranged(c_.reshape(gradient, shape_));
    const Proxy inverse = for_channels(inverse_deviation);
    const Proxy centred = c_.subtract(x_, spread(for_channels(mean)));
    const Proxy dbias = pixel_sums(dy);
    const Proxy dweight = c_.multiply(pixel_sums(c_.multiply(dy, centred)), inverse);
    // dx = inverse * (weight dy - mean(weight dy) - normed * mean(weight dy normed))
    const auto term = [&](const Proxy& sums) {
      return c_.multiply(for_channels(group_means(c_.multiply(sums, weight))), inverse);
    };
    const Proxy direct = c_.multiply(dy, spread(c_.multiply(inverse, weight)));
    const Proxy slope = spread(c_.multiply(term(dweight), inverse));
    const Proxy uncentred = c_.subtract(direct, c_.multiply(centred, slope));
    const Proxy dx = restored(c_.subtract(uncentred, spread(term(dbias))));
    return {dx, dweight, dbias};
  }

 private:
  // {N, pixels, C} or {N, C, H, W}
  Proxy arranged(const Proxy& x) {
    return has_channels_at_end_ ? c_.reshape(channels_to_end(c_, x), {shape_[0], -1, shape_[1]})
                                : as_feature_maps(c_, x);
  }

  Proxy restored(const Proxy& y) {
    return has_channels_at_end_ ? channels_from_end(c_, y, shape_) : y;
  }

  Proxy pixel_sums(const Proxy& x) {
    const Proxy sums = c_.sum(x, has_channels_at_end_ ? Axes{1} : Axes{2, 3});
    return c_.reshape(sums, {shape_[0], shape_[1]});
  }

  Proxy group_means(const Proxy& sums) {
    const Proxy grouped = c_.reshape(sums, {shape_[0], groups_, -1});
    return c_.scale(grouped.shape[2] > 1 ? c_.sum(grouped, {2}) : grouped, per_element_);
  }

  Proxy for_channels(const Proxy& per_group) {
    const Proxy groups = c_.reshape(per_group, {shape_[0], groups_});
    return c_.reshape(c_.unsqueeze(groups, 2, shape_[1] / groups_), {shape_[0], shape_[1]});
  }

  Proxy spread(const Proxy& per_channel) {
    const Proxy all = broadcast(per_channel, {shape_[0], shape_[1]});
    return has_channels_at_end_ ? c_.unsqueeze(all, 1) : c_.unsqueeze(c_.unsqueeze(all, 2), 3);
  }

  Call& c_;
  Shape shape_;
  int64_t groups_;
  double per_element_ = 1;
  bool has_channels_at_end_ = false;
  Proxy x_;
};

// (input, weight, bias, N, C, HxW, group, eps)
Results normalise_groups(Call& c) {
  const Proxy x = c.operand(0);
  const Proxy weight = norm_vector(c, 1, x.extent(1), 1);
  const Proxy bias = norm_vector(c, 2, x.extent(1), 0);
  return GroupNormaliser(c, x, c.integer(6)).forward(weight, bias, c.number(7));
}

// (grad_out, input, mean, rstd, weight, N, C, HxW, group, output_mask)
Results normalise_groups_backward(Call& c) {
  const Proxy x = c.tensor(1);
  if (x.size() == 0) {
    return zero_results(c);
  }
  const Proxy weight = norm_vector(c, 4, x.extent(1), 1);
  Results gradients =
      GroupNormaliser(c, x, c.integer(8)).backward(c.tensor(0), weight, c.tensor(2), c.tensor(3));
  gradients[1] = c.sum(gradients[1], {0});
  gradients[2] = c.sum(gradients[2], {0});
  return gradients;
}

// PyTorch runs an instance norm as a batch norm of {1, N * C, ...}. This finds the {N, C, ...}.
std::optional<Proxy> unmerged_instances(const Call& c, const Proxy& x) {
  if (x.rank() < 3 || x.shape[0] != 1 || !is_whole_value(c, x)) {
    return std::nullopt;
  }
  const Proxy base = c.proxy(x.base);
  const bool was_merged =
      base.rank() > 2 && base.shape[0] > 1 && base.shape[0] * base.shape[1] == x.shape[1];
  return was_merged ? std::optional(base) : std::nullopt;
}

// ---- Batch norms

// A volume becomes a matrix {pixels, C}: as feature maps it would be a View, which no fusion sees
// through.
Proxy batch_norm_input(Call& c, const Proxy& x) {
  if (x.rank() > 4) {
    return c.reshape(channels_to_end(c, x), {-1, x.shape[1]});
  }
  return x.rank() == 2 ? x : as_feature_maps(c, x);
}

// Puts the channels of the op's first result back in their place.
Results batch_norm_output(Call& c, Results results) {
  if (c.wants(0) && c.shape().size() > 4) {
    results[0] = channels_from_end(c, results[0], c.shape());
  }
  return results;
}

Proxy like_channels_of(Call& c, const Proxy& x, const Proxy& values) {
  return x.rank() == 2 ? values : along_channels(c, values);
}

// (input, weight, bias, running_mean, running_var, ...)
Results normalise_by_running(Call& c, double epsilon) {
  const Proxy x = batch_norm_input(c, c.operand(0));
  const int64_t channels = x.shape[1];
  const Proxy inverse =
      c.map(InverseSqrt{static_cast<float>(epsilon)}, norm_vector(c, 4, channels, 1));
  const Proxy factor = c.multiply(norm_vector(c, 1, channels, 1), inverse);
  const Proxy shift = c.multiply(norm_vector(c, 3, channels, 0), factor);
  const Proxy offset = c.subtract(norm_vector(c, 2, channels, 0), shift);
  const Proxy scaled = c.multiply(x, like_channels_of(c, x, factor));
  return batch_norm_output(c, c.add(scaled, like_channels_of(c, x, offset)));
}

// (input, weight, bias, ...). Returns the BatchNorm node.
Node add_batch_norm(Call& c, double epsilon) {
  const Proxy x = batch_norm_input(c, c.operand(0));
  const Proxy weight = norm_vector(c, 1, x.shape[1], 1);
  const Proxy bias = norm_vector(c, 2, x.shape[1], 0);
  c.apply(BatchNorm{static_cast<float>(epsilon)}, {x, weight, bias});
  return c.builder.graph.nodes.back();
}

Results batch_norm_results(Call& c, const Node& norm) {
  Results results = all_proxies(c, norm.outputs);
  results[2] = c.map(InverseSqrt{std::get<BatchNorm>(norm.op).epsilon}, results[2]);
  return batch_norm_output(c, results);
}

// (input, weight, bias, training, momentum, eps)
Results normalise_untracked(Call& c) {
  if (const std::optional<Proxy> x = unmerged_instances(c, c.operand(0))) {
    const Shape instances = {x->shape[0], x->shape[1]};
    const Proxy weight = c.reshape(norm_vector(c, 1, element_count(instances), 1), instances);
    const Proxy bias = c.reshape(norm_vector(c, 2, element_count(instances), 0), instances);
    return GroupNormaliser(c, *x, instances[1]).forward(weight, bias, c.number(5));
  }
  return batch_norm_results(c, add_batch_norm(c, c.number(5)));
}

bool is_whole_buffer(const Call& c, const Proxy& x) {
  return x.base != no_value && c.builder.graph.values[x.base].region == Region::buffers &&
         is_same(x, c.proxy(x.base));
}

// (input, weight, bias, running_mean, running_var, training, momentum, eps)
//     -> y, mean, inverse deviation, and the new running statistics
Results normalise_tracked(Call& c) {
  const int64_t channels = c.tensor(0).extent(1);
  Proxy mean = norm_vector(c, 3, channels, 0);
  Proxy variance = norm_vector(c, 4, channels, 1);
  Results results;
  if (!c.flag(5)) {
    results = normalise_by_running(c, c.number(7));
  } else {
    const Node norm = add_batch_norm(c, c.number(7));
    const std::vector<ValueId>& in = norm.inputs;
    const std::vector<ValueId>& out = norm.outputs;
    const int64_t count = c.tensor(0).size() / channels;
    const double momentum = c.number(6);
    results = batch_norm_results(c, norm);
    if (c.net != nullptr && c.net->training() && is_whole_buffer(c, mean) &&
        is_whole_buffer(c, variance)) {
      // They move after the step, by the moments of the whole batch.
      c.net->track_moments({in[1], in[2], mean.base, variance.base}, momentum, out[1], out[2],
                           count);
      c.net->record_stats(c.builder.layer, {in[0], in[1], in[2], out[1], out[2]},
                          static_cast<float>(c.number(7)));
    } else {
      const auto moved = [&](const Proxy& running, ValueId own, double factor) {
        const Proxy kept = c.scale(running, 1 - momentum);
        return c.add(kept, c.scale(c.proxy(own), momentum * factor));
      };
      mean = moved(mean, out[1], 1);
      variance = moved(variance, out[2], double(count) / double(count - 1));
    }
  }
  results.resize(3);
  results.insert(results.end(), {mean, variance});
  return results;
}

Results running_norm_gradients(Call& c, const Proxy& x, const Proxy& dy) {
  const int64_t channels = x.shape[1];
  const auto per_channel = [&](const Proxy& terms) {
    return c.reshape(x.rank() == 2 ? c.sum(terms, {0}) : sum_per_channel(c, terms), {channels});
  };
  const Proxy inverse =
      c.map(InverseSqrt{static_cast<float>(c.number(8))}, norm_vector(c, 4, channels, 1));
  const Proxy factor = c.multiply(norm_vector(c, 2, channels, 1), inverse);
  const Proxy dx = c.multiply(dy, like_channels_of(c, x, factor));
  const Proxy centred = c.subtract(x, like_channels_of(c, x, norm_vector(c, 3, channels, 0)));
  const Proxy dweight = c.multiply(per_channel(c.multiply(dy, centred)), inverse);
  const Proxy dbias = per_channel(dy);
  return {dx, dweight, dbias};
}

// (grad_out, input, weight, running_mean, running_var, save_mean, save_invstd, train, eps, mask)
Results normalise_batch_backward(Call& c) {
  const Proxy given = c.tensor(1);
  if (given.size() == 0) {
    return zero_results(c);
  }
  const int64_t channels = given.extent(1);
  const Proxy weight = norm_vector(c, 2, channels, 1);
  if (const auto x = c.flag(7) && !c.has(3) ? unmerged_instances(c, given) : std::nullopt) {
    return GroupNormaliser(c, *x, x->shape[1])
        .backward(c.tensor(0), c.reshape(weight, {x->shape[0], -1}), c.tensor(5), c.tensor(6));
  }
  const Proxy x = batch_norm_input(c, given);
  const Proxy dy = batch_norm_input(c, c.reshape(c.tensor(0), given.shape));
  if (!c.flag(7)) {
    return batch_norm_output(c, running_norm_gradients(c, x, dy));
  }
  const Proxy mean = norm_vector(c, 5, channels, 0);
  const std::optional<Node> norm = produced_by<BatchNorm>(c, mean);
  if (norm && norm->inputs[0] == c.value(x)) {
    const std::vector<ValueId>& in = norm->inputs;
    const ValueId own_weight = weight.constant ? in[1] : c.value(weight);
    c.builder.add_node(BatchNormGrad{std::get<BatchNorm>(norm->op)},
                       {c.value(dy), in[0], own_weight, in[2], norm->outputs[1], norm->outputs[2]});
  } else {
    // This variance includes the epsilon. Without a fused ReLU, the bias has no effect.
    const Proxy inverse = norm_vector(c, 6, channels, 1);
    const Proxy variance = c.divide(scalar(1), c.multiply(inverse, inverse));
    c.apply(BatchNormGrad{{.epsilon = 0}}, {dy, x, weight, weight, mean, variance});
  }
  return batch_norm_output(c, all_proxies(c, c.builder.graph.nodes.back().outputs));
}

// ---- Layer norms

// With the normalised axes merged into one.
Proxy layer_norm_rows(Call& c, size_t argument, size_t normalised_shape) {
  const Proxy x = c.tensor(argument);
  const int64_t axes = std::ssize(c.ints(normalised_shape));
  if (axes < 1 || axes > x.rank()) {
    refuse("it normalises {} axes of {}", axes, shape_text(x.shape));
  }
  Shape rows(x.shape.begin(), x.shape.end() - axes);
  rows.push_back(-1);
  return c.reshape(x, rows);
}

// (input, normalized_shape, weight, bias, eps)
Results normalise_rows(Call& c) {
  const Proxy x = layer_norm_rows(c, 0, 1);
  const Proxy weight = norm_vector(c, 2, x.shape.back(), 1);
  const Proxy bias = norm_vector(c, 3, x.shape.back(), 0);
  c.apply(LayerNorm{static_cast<float>(c.number(4))}, {x, weight, bias});
  return all_proxies(c, c.builder.graph.nodes.back().outputs);
}

// (grad_out, input, normalized_shape, mean, rstd, weight, bias, output_mask)
Results normalise_rows_backward(Call& c) {
  if (c.tensor(1).size() == 0) {
    return zero_results(c);
  }
  const Proxy x = layer_norm_rows(c, 1, 2);
  const Proxy dy = c.reshape(c.tensor(0), x.shape);
  const Proxy weight = norm_vector(c, 5, x.shape.back(), 1);
  const Proxy mean = norm_vector(c, 3, x.size() / x.shape.back(), 0);
  const Proxy inverse = norm_vector(c, 4, mean.size(), 1);
  c.apply(LayerNormGrad{}, {dy, x, weight, mean, inverse});
  return all_proxies(c, c.builder.graph.nodes.back().outputs);
}

}  // namespace

Lowerings norm_lowerings() {
  return {
      {"_native_batch_norm_legit.no_stats", normalise_untracked},
      {"_native_batch_norm_legit_functional.default", normalise_tracked},
      {"_native_batch_norm_legit_no_training.default",
       [](Call& c) { return normalise_by_running(c, c.number(6)); }},
      {"native_batch_norm_backward.default", normalise_batch_backward},
      {"native_group_norm.default", normalise_groups},
      {"native_group_norm_backward.default", normalise_groups_backward},
      {"native_layer_norm.default", normalise_rows},
      {"native_layer_norm_backward.default", normalise_rows_backward},
  };
}

}  // namespace lockstep::aten
