// The architecture of a model from an ONNX file: what it needs of the recipe and of the data.

#include <algorithm>
#include <iterator>

#include "import/onnx/assets.hpp"
#include "import/onnx/model_importer.hpp"
#include "import/onnx/proxy.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/import/onnx/onnx.hpp"

namespace lockstep::importing {
namespace {

void check_inputs(const ModelRecipe& recipe, const OnnxGraph& graph) {
  std::vector<std::string> names;
  for (const OnnxValue& input : graph.inputs) {
    names.push_back(input.name);
    if (!input.dtype()) {
      refuse(
          "the input {} of {} has the unsupported type {}; export the model in float32, and use "
          "--precision",
          input.name, recipe.name, onnx_type_name(input.type_code));
    }
    if (input.shape.empty() || input.shape[0] > onnx_max_elements) {
      refuse("the input {} of {} needs a shape whose first axis is the batch", input.name,
             recipe.name);
    }
  }
  const Schema extra = extra_inputs(recipe, graph);
  const auto seems_targets = [](const Field& field) {
    const std::string name = lower_case(field.name);
    return name == "y" || name.starts_with("target") || name.starts_with("label");
  };
  if (graph.inputs.size() < (recipe.loss == Loss::output ? 2 : 1) ||
      std::ranges::any_of(extra, seems_targets) || (reads_text(recipe) && !extra.empty())) {
    refuse(
        "{} takes {} ({}). A model takes the samples and any further arrays, and with --loss "
        "output the targets last; text gives only the tokens",
        recipe.name, counted(std::ssize(names), "input"), join(names, ", "));
  }
  for (const Field& field : extra) {
    if (!is_static(field.shape) || field.name == samples_field) {
      refuse(
          "the input {} of {} is not its first, so it needs a name other than x, and fixed axes "
          "after the batch",
          field.name, recipe.name);
    }
    check_shape(field.shape);
  }
}

void amend_needs(const ModelRecipe& recipe, const Assets& assets, DataNeeds& needs) {
  const auto imported = imported_from(assets);
  const OnnxGraph& graph = imported->file.graph();
  check_inputs(recipe, graph);
  if (reads_text(recipe)) {
    needs.samples = SampleKind::text;
    return;
  }
  needs.extra_inputs = extra_inputs(recipe, graph);
  needs.input_name = needs.extra_inputs.empty() ? "" : graph.inputs[0].name;
  if (graph.inputs[0].holds_integers()) {
    needs.input_dtype = graph.inputs[0].dtype() == DType::u8 ? DType::u8 : DType::i32;
  }
  if (const Shape sample = sample_of(graph.inputs[0].shape); is_static(sample)) {
    check_shape(sample);
    needs.input_shape = sample;
  }
  const size_t prediction = recipe.loss == Loss::output ? 1 : 0;
  const Shape scores =
      prediction < graph.outputs.size() ? graph.outputs[prediction].shape : Shape();
  const bool has_labels = recipe.loss == Loss::output
                              ? takes_labels(graph.inputs.back())
                              : recipe.loss == Loss::cross_entropy && scores_whole_samples(scores);
  needs.targets = has_labels ? TargetKind::classes : TargetKind::values;
  needs.integer_targets = recipe.loss == Loss::output ? graph.inputs.back().holds_integers()
                                                      : recipe.loss == Loss::cross_entropy;
  needs.integer_targets = needs.integer_targets && !has_labels;
  if (recipe.loss == Loss::cross_entropy && has_labels && scores.size() >= 2 && scores[1] > 0) {
    if (scores[1] == 1) {
      refuse(
          "{} gives one score for each sample, but cross-entropy needs one for each class; "
          "give --loss binary-cross-entropy or mse",
          recipe.name);
    }
    if (recipe.classes > 0 && recipe.classes != scores[1]) {
      refuse("--classes is {}, but {} scores {}; leave the option out", recipe.classes, recipe.name,
             scores[1]);
    }
    needs.classes = scores[1];
  }
}

// By layer, the lengths of the axes that it reduces.
std::map<std::string, std::set<int64_t>> reduction_lengths(const Graph& graph) {
  std::map<std::string, std::set<int64_t>> lengths;
  for (const Node& node : graph.nodes) {
    const Shape first = node.inputs.empty() ? Shape() : graph.shape(node.inputs[0]);
    if (const auto* product = std::get_if<MatMul>(&node.op)) {
      lengths[node.layer].insert(first[first.size() - (product->transpose_a ? 2 : 1)]);
    } else if (const auto* pool = std::get_if<MaxPool>(&node.op)) {
      lengths[node.layer].insert(pool->window.columns.size);
    } else if (is_one_of<Sum>(node.op)) {
      lengths[node.layer].insert(element_count(first) /
                                 element_count(graph.shape(node.outputs[0])));
    } else if (is_one_of<Softmax, LayerNorm, CrossEntropy, Attention>(node.op)) {
      lengths[node.layer].insert(is_one_of<Attention>(node.op) ? first[1] : first.back());
    }
  }
  return lengths;
}

// A second build shows whether the graph takes any grain, and where it mixes the samples.
void warn_of_mixing(Net& net) {
  Net larger(net.model, {net.grain.rows + 1}, net.mode);
  add_onnx_graph(larger);
  auto others = reduction_lengths(larger.graph);
  for (const auto& [layer, lengths] : reduction_lengths(net.graph)) {
    if (lengths != others[layer]) {
      net.traits.warnings.push_back(
          fmt::format("node {} mixes samples. It sees one grain at a time, not the whole batch, so "
                      "--grain shapes the model",
                      layer));
      return;
    }
  }
}

ValueId build(Net& net) {
  const bool is_first = net.spec.parameters.empty();
  const ValueId output = add_onnx_graph(net);
  if (is_first) {
    const auto imported = imported_from(net.model.assets());
    const Roles& roles = imported->roles;
    const std::vector<OnnxValue>& outputs = imported->file.graph().outputs;
    net.traits.aliases = roles.aliases;
    std::ranges::copy(roles.warnings, std::back_inserter(net.traits.warnings));
    if (net.recipe.loss != Loss::output && outputs.size() > 1) {
      net.traits.warnings.push_back(
          fmt::format("of the model's {} outputs only the first, {}, is used", outputs.size(),
                      outputs[0].name));
    }
    warn_of_mixing(net);
  }
  return output;
}

void resolve(ModelRecipe& recipe) {
  const TextRecipe& text = recipe.text;
  if (!reads_text(recipe) && (!text.tokens.empty() || !text.tokenizer.empty() ||
                              text.vocabulary > 0 || text.held_out >= 0)) {
    refuse("an ONNX model reads text only with --context, the length of its sequences; give it");
  }
  if (reads_text(recipe) && (recipe.loss != Loss::cross_entropy || recipe.classes > 0)) {
    refuse("text is trained with cross-entropy over its tokens; leave out --loss and --classes");
  }
  if (recipe.dropout > 0) {
    refuse(
        "--dropout does not apply to an ONNX model, which has its own Dropout nodes; leave it out");
  }
}

}  // namespace
}  // namespace lockstep::importing

namespace lockstep {

Architecture onnx_architecture() {
  return {.name = "onnx",
          .options = {"context", "tokens", "tokenizer", "vocabulary", "held-out"},
          .build = importing::build,
          .resolve = importing::resolve,
          .add_assets = importing::add_onnx_assets,
          .amend_needs = importing::amend_needs,
          .adapt_weights = importing::adapt_onnx_weights};
}

}  // namespace lockstep
