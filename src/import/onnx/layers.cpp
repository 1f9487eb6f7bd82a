// Norms, dropout and losses.

#include <algorithm>
#include <cmath>
#include <utility>

#include "import/onnx/call.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/nn/net.hpp"

namespace lockstep::importing {
namespace {

double epsilon_of(const Call& call) {
  return call.real("epsilon", 1e-5);
}

Term inverse_root(Call& call, const Term& x) {
  return call.map(InverseSqrt{static_cast<float>(epsilon_of(call))}, x);
}

Term by_channel(Call& call, const Term& x, const Term& weight, const Term& bias) {
  const Term scaled = call.multiply(x, per_channel(call, weight, x));
  return call.add(scaled, per_channel(call, bias, x));
}

// The kernel takes a matrix or feature maps.
Term for_batch_norm(Call& call, const Term& x) {
  const int64_t channels = x.extent(1);
  return x.rank() == 2 || x.rank() == 4 ? x : call.reshape(x, {x.shape[0], channels, 1, -1});
}

// The command decides between the grain's statistics and the running ones, whatever the file says.
Term tracked_batch_norm(Call& call) {
  const Term& x = call.input(0);
  const std::string& mean = call.node->inputs[3];
  const std::string module = module_of(mean);
  const Shape channels = {x.extent(1)};
  const auto tensor = [&](size_t i) { return call.value(call.reshape(call.input(i), channels)); };
  NormTensors tensors = {tensor(1), tensor(2), tensor(3), tensor(4)};
  // The file's 0.9 is rounded to float32, and 1 - 0.9F is 0.10000002.
  const double momentum = std::round((1 - call.real("momentum", 0.9)) * 1e7) / 1e7;
  const NormOptions options = {static_cast<float>(epsilon_of(call)), momentum};
  // Only --freeze stops the statistics. In PyTorch a gain without a gradient does not.
  if (call.fixed_in_file.contains(call.node->inputs[1])) {
    tensors.weight = call.builder.map(Scale{1}, tensors.weight);
  }
  std::vector<std::string>& counters = call.net->spec.step_counters;
  const std::string counter = module + ".num_batches_tracked";
  if (mean.ends_with(".running_mean") && std::ranges::count(counters, counter) == 0) {
    counters.push_back(counter);
  }
  const ValueId y =
      call.net->batch_norm(module, call.value(for_batch_norm(call, x)), tensors, options);
  return call.reshape(call.term(y), x.shape);
}

Term batch_norm(Call& call) {
  const Term& x = call.input(0);
  if (call.has(3) && call.statistics.contains(call.node->inputs[3])) {
    return tracked_batch_norm(call);
  }
  if (call.whole("training_mode", 0) == 0) {
    const Term factor = call.multiply(call.input(1), inverse_root(call, call.input(4)));
    return by_channel(call, x, factor,
                      call.subtract(call.input(2), call.multiply(call.input(3), factor)));
  }
  const std::vector<ValueId> out = call.builder.add_node(
      BatchNorm{static_cast<float>(epsilon_of(call))},
      {call.value(for_batch_norm(call, x)), call.value(call.input(1)), call.value(call.input(2))});
  const double momentum = call.real("momentum", 0.9);
  for (const size_t i : {1, 2}) {
    const Term kept = call.scale(call.input(2 + i), momentum);
    call.more_outputs.push_back(call.add(kept, call.scale(call.term(out[i]), 1 - momentum)));
  }
  return call.reshape(call.term(out[0]), x.shape);
}

Term layer_norm_rule(Call& call) {
  const Term& x = call.input(0);
  const int first_axis = x.axis(call.whole("axis", -1));
  if (call.wants(1) || call.wants(2)) {
    const Axes axes = axes_from(first_axis, x.rank());
    const Term mean = call.mean(x, axes);
    const Term centred = call.subtract(x, mean);
    call.more_outputs = {mean,
                         inverse_root(call, call.mean(call.multiply(centred, centred), axes))};
  }
  return layer_norm(call, x, first_axis, epsilon_of(call), call.input(1), call.input_or(2, 0));
}

Term group_norm(Call& call, int64_t groups) {
  const Term& x = call.input(0);
  if (groups < 1 || x.extent(1) % groups != 0) {
    refuse("{} groups do not divide {} channels", groups, x.extent(1));
  }
  const Term rows = call.reshape(x, {x.shape[0], groups, -1});
  const Term y = layer_norm(call, rows, 2, epsilon_of(call), number(1), number(0));
  // Before opset 21 there is a gain and a bias for each group.
  const bool by_group = call.input(1).size() != x.extent(1);
  return call.reshape(
      by_channel(call, by_group ? y : call.reshape(y, x.shape), call.input(1), call.input(2)),
      x.shape);
}

Term rms_norm(Call& call) {
  const Term& x = call.input(0);
  const Axes axes = axes_from(x.axis(call.whole("axis", -1)), x.rank());
  // Squares leave the range of fp16.
  const bool kept_fp32 = std::exchange(call.builder.graph.keeps_fp32, true);
  const Term factor = inverse_root(call, call.mean(call.multiply(x, x), axes));
  call.builder.graph.keeps_fp32 = kept_fp32;
  return call.multiply(call.multiply(x, factor), call.input(1));
}

// It drops in training and never else. PyTorch leaves it out of a model that is not to drop, and
// does not set its training mode inside attention.
Term dropout(Call& call) {
  const Term& x = call.input(0);
  const double probability = call.scalar(call.input_or(1, 0.5));
  if (!(probability >= 0 && probability < 1)) {
    refuse("its ratio is {}, but must be at least 0 and below 1", probability);
  }
  if (!call.training() || probability == 0 || x.size() == 0) {
    call.more_outputs = {broadcast(number(1, Kind::truth), x.shape)};
    return x;
  }
  // Each row of a mask has the random numbers of one place in the batch.
  const int64_t rows = x.size() % call.rows == 0 ? call.rows : 1;
  const DropoutMask op = {{rows, x.size() / rows},
                          static_cast<float>(probability),
                          random_key(call.net->model.recipe().seed, call.node->outputs[0])};
  const Term mask = call.reshape(call.apply(op, {}), x.shape);
  call.more_outputs = {call.less(number(0), mask)};
  return call.multiply(x, mask);
}

// `unweighted` gives each target's loss from scores {N, C, ...} and labels that are all classes.
Term weighted_loss(Call& call, Term (*unweighted)(Call&, const Term&, const Term&)) {
  const Term& scores = call.input(0);
  const Term& given = call.input(1);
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
  Term counts = broadcast(number(1), given.shape);
  if (call.has_attribute("ignore_index")) {
    const Term ignored = number(call.real("ignore_index", 0), Kind::whole);
    counts = with_kind(call.is_zero(call.equal(given, ignored)), Kind::real);
  }
  // Any other negative label is a mistake, and gives NaN as one that is too large does.
  const Term kept = call.keep(given, counts);
  const Term labels = call.where(call.less(kept, number(0)), number(0x1p31, Kind::whole), kept);
  const Term weights =
      call.has(2) ? call.multiply(counts, call.take(call.reshape(call.input(2), {-1}), 0, labels))
                  : counts;
  Term losses = call.multiply(call.keep(unweighted(call, scores, labels), counts), weights);
  const std::string reduction = call.choice("reduction", {"mean", "sum", "none"});
  if (reduction == "none") {
    return losses;
  }
  const auto total = [&](const Term& x) {
    return call.reshape(call.sum(x, axes_from(0, x.rank())), {});
  };
  const Term sum = total(losses);
  return reduction == "sum" ? sum : call.divide(sum, total(weights));
}

Term cross_entropies(Call& call, const Term& scores, const Term& labels) {
  const ValueId rows = call.value(call.as_rows(scores, {1}));
  const ValueId losses =
      call.builder.apply(CrossEntropy{}, {rows, call.indices(call.reshape(labels, {-1}))});
  return call.reshape(call.term(losses), labels.shape);
}

Term negated_scores(Call& call, const Term& scores, const Term& labels) {
  return call.scale(
      call.reshape(take_elements(call, scores, 1, call.unsqueeze(labels, 1)), labels.shape), -1);
}

}  // namespace

Term layer_norm(Call& call, const Term& x, int first_axis, double epsilon, const Term& weight,
                const Term& bias) {
  const Shape normalised(x.shape.begin() + first_axis, x.shape.end());
  Shape rows(x.shape.begin(), x.shape.begin() + first_axis);
  rows.push_back(element_count(normalised));
  const auto is_shared = [&](const Term& own) {
    return own.size() ==
           element_count(
               {own.shape.end() - std::min(own.rank(), x.rank() - first_axis), own.shape.end()});
  };
  if (!is_shared(weight) || !is_shared(bias)) {
    const Term y = layer_norm(call, x, first_axis, epsilon, number(1), number(0));
    return call.add(call.multiply(y, weight), bias);
  }
  const auto flat = [&](const Term& own) {
    return call.reshape(broadcast(own, with_ones_at(x.shape, axes_from(0, first_axis))), {-1});
  };
  const LayerNorm op = {static_cast<float>(epsilon)};
  return call.reshape(call.apply(op, {call.reshape(x, rows), flat(weight), flat(bias)}), x.shape);
}

void add_layer_rules(Rules& rules) {
  rules.add("BatchNormalization", 5, batch_norm);
  rules.add("LayerNormalization", 3, layer_norm_rule);
  rules.add("RMSNormalization", 2, rms_norm);
  rules.add("GroupNormalization", 3,
            [](Call& call) { return group_norm(call, call.whole("num_groups", 0)); });
  rules.add("InstanceNormalization", 3,
            [](Call& call) { return group_norm(call, call.input(0).extent(1)); });
  rules.add("Dropout", 1, dropout);
  rules.add("NegativeLogLikelihoodLoss", 1,
            [](Call& call) { return weighted_loss(call, negated_scores); });
  rules.add("SoftmaxCrossEntropyLoss", 1, [](Call& call) {
    if (call.wants(1)) {
      call.more_outputs = {softmax(call, call.input(0), 1, true)};
    }
    return weighted_loss(call, cross_entropies);
  });
}

}  // namespace lockstep::importing
