// The loss, and the backward pass that starts from it.

#include <algorithm>

#include "lockstep/core/error.hpp"
#include "lockstep/nn/net.hpp"

namespace lockstep {
namespace {

// Applies --gradient-factor before the gradient is summed, so the norm and clipping include it.
ValueId with_gradient_factor(Net& net, const std::string& parameter, ValueId gradient) {
  const std::vector<GroupFactor> own = factors_of(parameter, net.model.recipe().gradient_factors);
  if (own.size() > Scheduled::max_changes) {
    refuse("--gradient-factor has {} entries for {}; the most is {}", own.size(), parameter,
           Scheduled::max_changes);
  }
  Scheduled factor;
  for (const GroupFactor& group : own) {
    factor.steps[factor.changes] = group.from;
    factor.values[factor.changes++] = static_cast<float>(group.factor);
  }
  return own.empty() ? gradient : net.multiply(gradient, net.apply(factor, {}));
}

}  // namespace

void Net::add_loss(ValueId terms) {
  add_node(AddTotal{loss_total}, {terms});
  loss_terms_.push_back(terms);
}

void Net::count_targets(ValueId counts) {
  add_node(AddTotal{targets_total}, {counts});
  counts_targets_ = true;
}

std::vector<ValueId> Net::cross_entropy(ValueId logits, ValueId labels, double smoothing) {
  layer = "loss";
  std::vector<ValueId> out =
      add_node(CrossEntropy{static_cast<float>(smoothing)}, {logits, labels});
  add_loss(out[0]);
  add_node(AddTotal{correct_total}, {out[1]});
  count_targets(out[2]);
  traits.classifies = true;
  return out;
}

// Adds the targets as the next input. For mse and binary cross-entropy a sample is one target.
void Net::add_recipe_loss(ValueId output) {
  layer = "loss";
  const int64_t rows = shape(output)[0];
  output = reshape(output, {rows, -1});
  if (recipe.loss == Loss::cross_entropy) {
    cross_entropy(output, graph.add_input({rows}, DType::i32), recipe.label_smoothing);
    return;
  }
  const ValueId given = graph.add_input(batched(rows, shapes.output), DType::f32);
  const ValueId targets = reshape(given, shape(output));
  graph.keeps_fp32 = true;
  ValueId terms = no_value;
  if (recipe.loss == Loss::mse) {
    const ValueId error = subtract(output, targets);
    terms = multiply(error, error);
  } else {
    // The output is a logit: -y ln s(x) - (1 - y) ln(1 - s(x)) = softplus(x) - x y.
    const ValueId normaliser = map(Softplus{}, output);
    terms = subtract(normaliser, multiply(output, targets));
  }
  add_loss(mean(terms, 1, 2));
  count_targets(constant(1, {rows}));
  graph.keeps_fp32 = false;
}

void Net::add_gradient(const std::string& parameter, ValueId gradient) {
  const auto found = std::ranges::find(spec.parameters, parameter, &TensorSpec::name);
  layer = parameter;
  add_node(AddGradient{static_cast<int>(found - spec.parameters.begin()), found->offset},
           {with_gradient_factor(*this, parameter, gradient)});
}

void Net::add_backward() {
  layer = "loss";
  ValueId loss = loss_terms_.at(0);
  if (loss_terms_.size() > 1) {
    std::vector<ValueId> flat;
    for (const ValueId terms : loss_terms_) {
      flat.push_back(reshape(terms, {-1}));
    }
    loss = concat(flat, 0);
  }
  const ValueId seed = apply(LossSeed{shape(loss)}, {});
  std::vector<ValueId> leaves;
  for (const TensorSpec& leaf : spec.parameters) {
    leaves.push_back(tensors_.at(leaf.name));
  }
  differentiate(graph, loss, seed, leaves, [&](int index, ValueId gradient) {
    add_gradient(spec.parameters[index].name, gradient);
  });
}

}  // namespace lockstep
