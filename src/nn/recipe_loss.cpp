// The losses of --loss, with class weights, sample weights and the second targets of mixed samples.

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/nn/net.hpp"

namespace lockstep {
namespace {

struct WeightedTargets {
  ValueId targets;
  ValueId weights = no_value;  // {N, 1}
};

// The inputs that follow a grain's samples; see Grain::inputs.
std::vector<WeightedTargets> add_target_inputs(Net& net, const Shape& sample, DType dtype) {
  const DataRecipe& data = net.model.recipe().data;
  const bool mixes = net.training() && data.augmentation.mixes();
  std::vector<WeightedTargets> sets(mixes ? 2 : 1);
  for (WeightedTargets& set : sets) {
    set.targets = net.graph.add_input(batched(net.grain.rows, sample), dtype);
    if (mixes || !data.reading.sample_weights.empty()) {
      set.weights = net.graph.add_input({net.grain.rows, 1}, DType::f32);
    }
  }
  return sets;
}

ValueId with_sample_weights(Net& net, ValueId x, const WeightedTargets& set) {
  return set.weights == no_value ? x
                                 : net.multiply(net.reshape(x, {net.grain.rows, -1}), set.weights);
}

ValueId weight_literal(Net& net, const Shape& shape, const std::vector<double>& weights) {
  return net.literal(shape, std::vector<float>(weights.begin(), weights.end()));
}

struct WeightedTerms {
  ValueId losses;
  ValueId weights;
};

// As PyTorch's: a label's term has its class's weight, and the smoothing weighs every class.
// `plain` holds the outputs of a CrossEntropy without smoothing.
WeightedTerms with_class_weights(Net& net, ValueId logits, ValueId labels,
                                 const std::vector<ValueId>& plain) {
  const std::vector<double>& weights = net.recipe.class_weights;
  const int64_t classes = net.shape(logits)[1];
  if (std::ssize(weights) != classes) {
    refuse("--class-weights has {}, but the model scores {}; give one for each, in their order",
           counted(std::ssize(weights), "number"), counted(classes, "class"));
  }
  const ValueId table = weight_literal(net, {classes}, weights);
  const ValueId known = net.map(Clip{0, static_cast<float>(classes - 1)}, labels);
  const ValueId own = net.multiply(net.apply(Gather{}, {table, known}), plain[2]);
  ValueId losses = net.multiply(plain[0], own);
  if (const double smoothing = net.recipe.label_smoothing; smoothing > 0) {
    const ValueId weighted = net.multiply(net.apply(Softmax{true}, {logits}), table);
    const ValueId spread = net.multiply(net.reshape(net.mean(weighted, 1, 2), {-1}), plain[2]);
    losses = net.subtract(net.scale(losses, 1 - smoothing), net.scale(spread, smoothing));
  }
  return {losses, own};
}

// The output is a logit: -y ln s(x) - (1 - y) ln(1 - s(x)) = softplus(x) - x y.
ValueId binary_cross_entropy(Net& net, ValueId output, ValueId targets) {
  const std::vector<double>& weights = net.recipe.positive_weights;
  if (weights.empty()) {
    const ValueId normaliser = net.map(Softplus{}, output);
    return net.subtract(normaliser, net.multiply(output, targets));
  }
  const int64_t count = std::ssize(weights);
  if (const int64_t labels = target_columns(net.shapes.output); count != 1 && count != labels) {
    refuse("--pos-weight has {} numbers, but targets of shape {} take one, or one for each of {}",
           count, shape_text(net.shapes.output), counted(labels, "label"));
  }
  const Shape planes = {net.grain.rows, count, -1};
  const ValueId x = net.reshape(output, planes);
  const ValueId y = net.reshape(targets, planes);
  const ValueId positive = net.multiply(net.map(Softplus{}, net.scale(x, -1)), y);
  const ValueId negative = net.multiply(net.map(Softplus{}, x), net.shift(net.scale(y, -1), 1));
  const ValueId weighted = net.multiply(positive, weight_literal(net, {count, 1}, weights));
  return net.reshape(net.add(weighted, negative), net.shape(output));
}

}  // namespace

void Net::add_recipe_loss(ValueId output) {
  layer = "loss";
  output = reshape(output, {shape(output)[0], -1});
  if (recipe.loss == Loss::cross_entropy) {
    add_label_loss(output, {}, [](ValueId labels) { return labels; });
  } else {
    add_value_loss(output);
  }
}

// Returns the total that sums the targets' weights, or -1 if they all have weight 1.
int64_t Net::reserve_divisor() {
  const DataRecipe& data = model.recipe().data;
  const bool has_weights = recipe.weights_classes() || !data.reading.sample_weights.empty();
  has_recipe_loss_ = true;
  if (has_weights && !loss_terms_.empty()) {
    refuse("the model adds losses of its own, which class and sample weights would rescale");
  }
  if (!has_weights && !data.augmentation.mixes()) {
    return -1;
  }
  return traits.divisor_total = reserve_totals(1);
}

void Net::add_label_loss(ValueId logits, const Shape& labels,
                         const std::function<ValueId(ValueId)>& as_indices) {
  const int64_t divisor = reserve_divisor();
  const std::vector<WeightedTargets> sets = add_target_inputs(*this, labels, DType::i32);
  if (divisor < 0) {
    cross_entropy(logits, as_indices(sets[0].targets), recipe.label_smoothing);
    return;
  }
  const bool weights_classes = recipe.weights_classes();
  for (const WeightedTargets& set : sets) {
    const ValueId indices = as_indices(set.targets);
    layer = "loss";
    const auto smoothing = static_cast<float>(weights_classes ? 0 : recipe.label_smoothing);
    const std::vector<ValueId> out = add_node(CrossEntropy{smoothing}, {logits, indices});
    if (!counts_targets_) {
      add_node(AddTotal{correct_total}, {out[1]});
      count_targets(out[2]);
      score_labels(logits, indices);
    }
    graph.keeps_fp32 = true;
    const WeightedTerms terms = weights_classes ? with_class_weights(*this, logits, indices, out)
                                                : WeightedTerms{out[0], out[2]};
    add_loss(with_sample_weights(*this, terms.losses, set));
    add_node(AddTotal{divisor}, {with_sample_weights(*this, terms.weights, set)});
    graph.keeps_fp32 = false;
  }
  traits.classifies = true;
}

// For mse and binary cross-entropy a sample is one target.
void Net::add_value_loss(ValueId output) {
  const int64_t divisor = reserve_divisor();
  const std::vector<WeightedTargets> sets = add_target_inputs(*this, shapes.output, DType::f32);
  graph.keeps_fp32 = true;
  for (const WeightedTargets& set : sets) {
    const ValueId targets = reshape(set.targets, shape(output));
    ValueId terms = no_value;
    if (recipe.loss == Loss::mse) {
      const ValueId error = subtract(output, targets);
      terms = multiply(error, error);
    } else {
      terms = binary_cross_entropy(*this, output, targets);
    }
    add_loss(with_sample_weights(*this, mean(terms, 1, 2), set));
    if (divisor >= 0) {
      add_node(AddTotal{divisor},
               {set.weights != no_value ? set.weights : constant(1, {grain.rows})});
    }
  }
  count_targets(constant(1, {grain.rows}));
  graph.keeps_fp32 = false;
  score_values(output, sets[0].targets);
  scoring.has_values = recipe.loss == Loss::mse;
  scoring.is_binary = !scoring.has_values;
}

}  // namespace lockstep
