#include "lockstep/nn/net.hpp"

namespace lockstep {

void Net::add_loss(ValueId terms) {
  add_node(AddTotal{loss_total}, {terms});
  loss_terms.push_back(terms);
}

void Net::count_targets(ValueId counts) {
  add_node(AddTotal{targets_total}, {counts});
  counts_targets = true;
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

}  // namespace lockstep
