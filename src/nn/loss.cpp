// The loss, and the backward pass that starts from it.

#include <algorithm>
#include <utility>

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

// An output needs memory of its own, in row-major order.
ValueId output_copy(Net& net, ValueId x) {
  const bool before = std::exchange(net.graph.keeps_fp32, true);
  const ValueId copy = net.map(Copy{}, x);
  net.graph.keeps_fp32 = before;
  return copy;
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
  score_labels(logits, labels);
  return out;
}

void Net::score_labels(ValueId scores, ValueId labels) {
  if (!gives_scores) {
    return;
  }
  scoring.has_labels = true;
  scoring.columns = shape(scores)[1];
  scoring.rows_per_sample = shape(scores)[0] / grain.rows;
  scored = {output_copy(*this, scores), output_copy(*this, labels)};
}

void Net::score_values(ValueId scores, ValueId targets) {
  if (!gives_scores) {
    return;
  }
  const Shape given = shape(targets);
  scoring.columns = target_columns({given.begin() + 1, given.end()});
  scoring.rows_per_sample = element_count(given) / grain.rows / scoring.columns;
  for (const ValueId x : {scores, targets}) {
    const ValueId planes = reshape(x, {grain.rows, scoring.columns, -1});
    const ValueId rows = reshape(transpose(planes, {0, 2, 1}), {-1, scoring.columns});
    scored.push_back(output_copy(*this, rows));
  }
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
