#include "lockstep/nn/model.hpp"

#include <algorithm>
#include <utility>

#include "lockstep/core/error.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/graph/node_order.hpp"
#include "lockstep/nn/net.hpp"
#include "lockstep/optim/muon.hpp"

namespace lockstep {
namespace {

void require_match(const ModelSpec& spec, const std::string& option, const std::string& pattern) {
  std::vector<std::string> names;
  for (const TensorSpec& parameter : spec.parameters) {
    names.push_back(parameter.name);
  }
  for (const TensorSpec& buffer : spec.buffers) {
    if (buffer.frozen) {
      names.push_back(buffer.name);
    }
  }
  if (std::ranges::none_of(names, [&](const auto& name) { return glob_matches(pattern, name); })) {
    refuse("--{} '{}' matches no parameter; the model has {}", option, pattern, join(names, ", "));
  }
}

// Refuses a pattern that matches no parameter, and marks the parameters of --no-decay.
void apply_patterns(const Recipe& recipe, ModelSpec& spec) {
  for (const std::string& pattern : recipe.model.freeze) {
    require_match(spec, "freeze", pattern);
  }
  for (const GroupFactor& group : recipe.gradient_factors) {
    require_match(spec, "gradient-factor", group.pattern);
  }
  for (const GroupFactor& group : recipe.lr_factors) {
    require_match(spec, "lr-factor", group.pattern);
  }
  for (const std::string& pattern : recipe.optimizer.muon_parameters) {
    require_match(spec, "muon-parameters", pattern);
  }
  for (const std::string& pattern : recipe.optimizer.no_decay) {
    require_match(spec, "no-decay", pattern);
    for (TensorSpec& parameter : spec.parameters) {
      parameter.decays = parameter.decays && !glob_matches(pattern, parameter.name);
    }
  }
  if (spec.parameters.empty()) {
    refuse("the model has no parameter to train{}",
           recipe.model.freeze.empty() ? "" : "; --freeze takes them all");
  }
}

void check_weights_are_used(const Recipe& recipe) {
  const std::pair<bool, const char*> options[] = {
      {recipe.model.weights_classes(), "class-weights"},
      {!recipe.model.positive_weights.empty(), "pos-weight"},
      {!recipe.data.reading.sample_weights.empty(), "sample-weights"}};
  for (const auto& [is_given, name] : options) {
    if (is_given) {
      refuse("--{} is for the losses of --loss, but {} computes its own; {}", name,
             recipe.model.name,
             recipe.model.is_file() ? "weight the loss in the module" : "leave the option out");
    }
  }
}

void place_average(ModelSpec& spec) {
  spec.average_floats = spec.parameter_floats;
  for (RunningMoments& moments : spec.moments) {
    moments.average_offset = spec.average_floats;
    spec.average_floats += 2 * moments.channels;
  }
}

}  // namespace

Model::Model(const Architecture& architecture, Recipe recipe, SampleShapes shapes, Assets assets)
    : architecture_(&architecture),
      recipe_(std::move(recipe)),
      shapes_(std::move(shapes)),
      assets_(std::move(assets)) {
  Net net(*this, {architecture_->small_grain}, Mode::train);
  net.add_forward(*architecture_);
  spec_ = std::move(net.spec);
  traits_ = std::move(net.traits);

  // A step reads back only the reported totals, so they go first and the batch norms' move up.
  spec_.reported_totals = net.reported_totals_;
  spec_.totals += net.reported_totals_ - common_totals;
  for (RunningMoments& moments : spec_.moments) {
    moments.first_total += net.reported_totals_ - common_totals;
  }
  apply_patterns(recipe_, spec_);
  if (!net.has_recipe_loss_) {
    check_weights_are_used(recipe_);
  }
  if (recipe_.optimizer.averages_weights()) {
    place_average(spec_);
  }
  if (recipe_.optimizer.kind == OptimizerKind::muon) {
    choose_muon_matrices();
  }
}

void Model::choose_muon_matrices() {
  const std::vector<std::string>& patterns = recipe_.optimizer.muon_parameters;
  std::set<int64_t> hidden;
  if (patterns.empty()) {
    const Mode forward =
        traits_.batch_outputs.empty() ? Mode::evaluate : Mode::embed_for_evaluation;
    hidden = hidden_layer_parameters(graph({architecture_->small_grain}, forward));
  }
  for (TensorSpec& tensor : spec_.parameters) {
    const auto matches = [&](const std::string& glob) { return glob_matches(glob, tensor.name); };
    tensor.is_muon_matrix = hidden.contains(tensor.offset) ||
                            (is_matrix(tensor.shape) && std::ranges::any_of(patterns, matches));
  }
  if (std::ranges::none_of(spec_.parameters, &TensorSpec::is_muon_matrix)) {
    refuse(
        "--optimizer muon finds no trained matrix {}; name some with --muon-parameters, or use "
        "adamw",
        patterns.empty() ? "between the first layer and the last" : "of these names");
  }
}

Graph Model::graph(const GrainShape& grain, Mode mode) const {
  Net net(*this, grain, mode);
  const ValueId output = net.add_forward(*architecture_);
  std::vector<ValueId> outputs = net.stats;
  if (mode == Mode::predict) {
    outputs = {output};
  } else if (mode == Mode::score) {
    outputs = net.scored;
  } else if (mode != Mode::evaluate) {
    outputs.insert(outputs.end(), net.extra_outputs.begin(), net.extra_outputs.end());
  }
  // A captured step is ordered op by op as it is lowered, and has its backward pass already.
  if (!net.has_own_gradients) {
    canonicalize_order(net.graph, 0, outputs);
    if (mode == Mode::train) {
      net.add_backward();
    }
  }
  net.graph.outputs = outputs;
  return std::move(net.graph);
}

Shape Model::prediction_shape() const {
  const Graph prediction = graph({architecture_->small_grain}, Mode::predict);
  const Shape shape = prediction.shape(prediction.outputs[0]);
  return {shape.begin() + 1, shape.end()};
}

Scoring Model::scoring() const {
  Net net(*this, {architecture_->small_grain}, Mode::score);
  net.add_forward(*architecture_);
  return net.scoring;
}

double Model::loss_divisor(std::span<const double> totals) const {
  return totals[traits_.divisor_total] > 0 ? totals[traits_.divisor_total] : 1;
}

std::vector<Metric> Model::metrics(std::span<const double> totals) const {
  std::vector<Metric> all;
  for (const auto& reporter : traits_.reporters) {
    const std::vector<Metric> some = reporter(totals);
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

void Model::check_assertions(std::span<const double> totals, const std::string& where) const {
  for (const auto& [total, claim] : traits_.assertions) {
    if (totals[total] > 0) {
      throw SharedError(
          ExitCode::failure,
          fmt::format("{}, a check in the model failed that held for its example batch: {}. The "
                      "captured graph is valid only while it holds; mend the data or the model",
                      where, claim));
    }
  }
}

ModelState Model::initial_state() const {
  Net net(*this, {architecture_->small_grain}, Mode::train);
  net.add_forward(*architecture_);
  const auto fill = [&](const std::vector<TensorSpec>& tensors, int64_t floats) {
    std::vector<float> values(floats);
    for (const TensorSpec& tensor : tensors) {
      net.initializers_.at(tensor.name)(std::span(values).subspan(tensor.offset, tensor.size()),
                                        random_key(recipe_.seed, tensor.name));
    }
    return values;
  };
  return {fill(spec_.parameters, spec_.parameter_floats), fill(spec_.buffers, spec_.buffer_floats)};
}

void Model::adapt_weights(std::vector<NamedTensor>& tensors) const {
  if (architecture_->adapt_weights != nullptr) {
    architecture_->adapt_weights(*this, tensors);
  }
}

}  // namespace lockstep
