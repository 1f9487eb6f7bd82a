// Norms, dropout and losses.

#include <algorithm>
#include <cmath>
#include <utility>

#include "import/onnx/node_context.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/random.hpp"

namespace lockstep::importing {
namespace {

double epsilon_of(const NodeContext& ctx) {
  return ctx.get_float("epsilon", 1e-5);
}

Proxy rsqrt(NodeContext& ctx, const Proxy& x) {
  return ctx.map(InverseSqrt{static_cast<float>(epsilon_of(ctx))}, x);
}

Proxy by_channel(NodeContext& ctx, const Proxy& x, const Proxy& weight, const Proxy& bias) {
  const Proxy scaled = ctx.multiply(x, per_channel(ctx, weight, x));
  return ctx.add(scaled, per_channel(ctx, bias, x));
}

// The kernel takes a matrix or feature maps.
Proxy for_batch_norm(NodeContext& ctx, const Proxy& x) {
  const int64_t channels = x.extent(1);
  return x.rank() == 2 || x.rank() == 4 ? x : ctx.reshape(x, {x.shape[0], channels, 1, -1});
}

// The command decides between the grain's statistics and the running ones, whatever the file says.
Proxy tracked_batch_norm(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const std::string& mean = ctx.node->inputs[3];
  const std::string module = module_of(mean);
  const Shape channels = {x.extent(1)};
  const auto tensor = [&](size_t i) { return ctx.value(ctx.reshape(ctx.input(i), channels)); };
  NormTensors tensors = {tensor(1), tensor(2), tensor(3), tensor(4)};
  // The file's 0.9 is rounded to float32, and 1 - 0.9F is 0.10000002.
  const double momentum = std::round((1 - ctx.get_float("momentum", 0.9)) * 1e7) / 1e7;
  const NormOptions options = {static_cast<float>(epsilon_of(ctx)), momentum};
  // Only --freeze stops the statistics. In PyTorch a weight without a gradient does not.
  if (ctx.fixed_in_file.contains(ctx.node->inputs[1])) {
    tensors.weight = ctx.builder.map(Scale{1}, tensors.weight);
  }
  std::vector<std::string>& counters = ctx.net->spec.step_counters;
  const std::string counter = module + ".num_batches_tracked";
  if (mean.ends_with(".running_mean") && std::ranges::count(counters, counter) == 0) {
    counters.push_back(counter);
  }
  const ValueId y =
      ctx.net->batch_norm(module, ctx.value(for_batch_norm(ctx, x)), tensors, options);
  return ctx.reshape(ctx.proxy(y), x.shape);
}

Proxy batch_norm(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  if (ctx.has(3) && ctx.statistics.contains(ctx.node->inputs[3])) {
    return tracked_batch_norm(ctx);
  }
  if (ctx.get_int("training_mode", 0) == 0) {
    const Proxy factor = ctx.multiply(ctx.input(1), rsqrt(ctx, ctx.input(4)));
    return by_channel(ctx, x, factor,
                      ctx.subtract(ctx.input(2), ctx.multiply(ctx.input(3), factor)));
  }
  const std::vector<ValueId> out = ctx.builder.add_node(
      BatchNorm{static_cast<float>(epsilon_of(ctx))},
      {ctx.value(for_batch_norm(ctx, x)), ctx.value(ctx.input(1)), ctx.value(ctx.input(2))});
  const double momentum = ctx.get_float("momentum", 0.9);
  for (const size_t i : {1, 2}) {
    const Proxy kept = ctx.scale(ctx.input(2 + i), momentum);
    ctx.more_outputs.push_back(ctx.add(kept, ctx.scale(ctx.proxy(out[i]), 1 - momentum)));
  }
  return ctx.reshape(ctx.proxy(out[0]), x.shape);
}

Proxy layer_norm_op(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const int first_axis = x.axis(ctx.get_int("axis", -1));
  if (ctx.wants(1) || ctx.wants(2)) {
    const Axes axes = axes_from(first_axis, x.rank());
    const Proxy mean = ctx.mean(x, axes);
    const Proxy centred = ctx.subtract(x, mean);
    ctx.more_outputs = {mean, rsqrt(ctx, ctx.mean(ctx.multiply(centred, centred), axes))};
  }
  return layer_norm(ctx, x, first_axis, epsilon_of(ctx), ctx.input(1), ctx.input_or(2, 0));
}

Proxy group_norm(NodeContext& ctx, int64_t groups) {
  const Proxy& x = ctx.input(0);
  if (groups < 1 || x.extent(1) % groups != 0) {
    refuse("{} groups do not divide {} channels", groups, x.extent(1));
  }
  const Proxy rows = ctx.reshape(x, {x.shape[0], groups, -1});
  const Proxy y = layer_norm(ctx, rows, 2, epsilon_of(ctx), scalar(1), scalar(0));
  // Before opset 21 there is a weight and a bias for each group.
  const bool by_group = ctx.input(1).size() != x.extent(1);
  return ctx.reshape(
      by_channel(ctx, by_group ? y : ctx.reshape(y, x.shape), ctx.input(1), ctx.input(2)), x.shape);
}

Proxy rms_norm(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const Axes axes = axes_from(x.axis(ctx.get_int("axis", -1)), x.rank());
  // Squares leave the range of fp16.
  const bool kept_fp32 = std::exchange(ctx.builder.graph.keeps_fp32, true);
  const Proxy factor = rsqrt(ctx, ctx.mean(ctx.multiply(x, x), axes));
  ctx.builder.graph.keeps_fp32 = kept_fp32;
  return ctx.multiply(ctx.multiply(x, factor), ctx.input(1));
}

double dropout_ratio(NodeContext& ctx, const OnnxNode& node) {
  return NodeContext::has(node, 1) ? ctx.item(ctx.input_of(node, 1)) : 0.5;
}

// The node's training_mode is ignored: PyTorch omits the node from a model in eval mode, and does
// not set that input inside attention.
Proxy dropout(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const double probability = dropout_ratio(ctx, *ctx.node);
  if (!(probability >= 0 && probability < 1)) {
    refuse("its ratio is {}, but must be at least 0 and below 1", probability);
  }
  if (!ctx.training() || probability == 0 || x.size() == 0) {
    ctx.more_outputs = {broadcast(scalar(1, DType::boolean), x.shape)};
    return x;
  }
  const Proxy mask = ctx.reshape(ctx.apply(dropout_mask(ctx, *ctx.node), {}), x.shape);
  ctx.more_outputs = {ctx.less(scalar(0), mask)};
  return ctx.multiply(x, mask);
}

// `unweighted` gives each target's loss from scores {N, C, ...} and labels that are all classes.
template <Proxy (*unweighted)(NodeContext&, const Proxy&, const Proxy&)>
Proxy weighted_loss(NodeContext& ctx) {
  const Proxy& scores = ctx.input(0);
  const Proxy& given = ctx.input(1);
  Shape expected = scores.shape;
  expected.erase(expected.begin() + scores.axis(1));
  if (given.shape == scores.shape) {
    refuse(
        "its targets are probabilities, but in ONNX this loss takes class numbers only; write it "
        "as -(targets * output.log_softmax(1)).sum(1)");
  }
  if (given.shape != expected) {
    refuse("its targets are {}, but its scores {}", shape_text(given.shape),
           shape_text(scores.shape));
  }
  Proxy counts = broadcast(scalar(1), given.shape);
  if (ctx.has_attribute("ignore_index")) {
    const Proxy ignored = scalar(ctx.get_float("ignore_index", 0), DType::i64);
    counts = ctx.cast(ctx.not_equal(given, ignored), DType::f32);
  }
  // Any other negative label is a mistake, and gives NaN as one that is too large does.
  const Proxy kept = ctx.keep_where(given, counts);
  const Proxy labels = ctx.where(ctx.is_negative(kept), scalar(0x1p31, DType::i64), kept);
  const Proxy weights =
      ctx.has(2) ? ctx.multiply(counts, ctx.take(ctx.reshape(ctx.input(2), {-1}), 0, labels))
                 : counts;
  Proxy losses = ctx.multiply(ctx.keep_where(unweighted(ctx, scores, labels), counts), weights);
  const std::string reduction = ctx.get_choice("reduction", {"mean", "sum", "none"});
  if (reduction == "none") {
    ctx.losses.push_back({losses, counts, ctx.has(2)});
    return losses;
  }
  const auto total = [&](const Proxy& x) {
    return ctx.reshape(ctx.sum(x, axes_from(0, x.rank())), {});
  };
  const Proxy sum = total(losses);
  return reduction == "sum" ? sum : ctx.divide(sum, total(weights));
}

Proxy cross_entropies(NodeContext& ctx, const Proxy& scores, const Proxy& labels) {
  if (ctx.wants(1)) {
    ctx.more_outputs = {softmax(ctx, scores, 1, true)};
  }
  const ValueId rows = ctx.value(ctx.as_rows(scores, {1}));
  const ValueId losses =
      ctx.builder.apply(CrossEntropy{}, {rows, ctx.index_value(labels, scores.shape[1])});
  return ctx.reshape(ctx.proxy(losses), labels.shape);
}

Proxy negated_scores(NodeContext& ctx, const Proxy& scores, const Proxy& labels) {
  return ctx.scale(
      ctx.reshape(take_elements(ctx, scores, 1, ctx.unsqueeze(labels, 1)), labels.shape), -1);
}

}  // namespace

DropoutMask dropout_mask(NodeContext& ctx, const OnnxNode& node) {
  // Each row of a mask has the random numbers of one position in the batch.
  const int64_t size = ctx.input_of(node, 0).size();
  const int64_t rows = size % ctx.rows == 0 ? ctx.rows : 1;
  return {{rows, size / rows},
          static_cast<float>(dropout_ratio(ctx, node)),
          random_key(ctx.net->model.recipe().seed, node.outputs[0])};
}

Proxy layer_norm(NodeContext& ctx, const Proxy& x, int first_axis, double epsilon,
                 const Proxy& weight, const Proxy& bias) {
  const Shape normalised(x.shape.begin() + first_axis, x.shape.end());
  Shape rows(x.shape.begin(), x.shape.begin() + first_axis);
  rows.push_back(element_count(normalised));
  const auto is_shared = [&](const Proxy& own) {
    return own.size() ==
           element_count(
               {own.shape.end() - std::min(own.rank(), x.rank() - first_axis), own.shape.end()});
  };
  if (!is_shared(weight) || !is_shared(bias)) {
    const Proxy y = layer_norm(ctx, x, first_axis, epsilon, scalar(1), scalar(0));
    return ctx.add(ctx.multiply(y, weight), bias);
  }
  const auto flat = [&](const Proxy& own) {
    return ctx.reshape(broadcast(own, with_ones_at(x.shape, axes_from(0, first_axis))), {-1});
  };
  const LayerNorm op = {static_cast<float>(epsilon)};
  return ctx.reshape(ctx.apply(op, {ctx.reshape(x, rows), flat(weight), flat(bias)}), x.shape);
}

Converters layer_converters() {
  return {
      {"BatchNormalization", {5, batch_norm}},
      {"LayerNormalization", {3, layer_norm_op}},
      {"RMSNormalization", {2, rms_norm}},
      {"GroupNormalization",
       {3, [](NodeContext& ctx) { return group_norm(ctx, ctx.get_int("num_groups", 0)); }}},
      {"InstanceNormalization",
       {3, [](NodeContext& ctx) { return group_norm(ctx, ctx.input(0).extent(1)); }}},
      {"Dropout", {1, dropout}},
      {"NegativeLogLikelihoodLoss", {1, weighted_loss<negated_scores>}},
      {"SoftmaxCrossEntropyLoss", {1, weighted_loss<cross_entropies>}},
  };
}

}  // namespace lockstep::importing
