// The architecture of a model from an ONNX file: what it needs of the recipe and of the data.

#include <algorithm>
#include <iterator>

#include "import/onnx/assets.hpp"
#include "import/onnx/model_importer.hpp"
#include "import/proxy.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"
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
// lockstep_onnx.export() also finds reorderings, and uses of the batch size.
std::optional<std::string> part_that_mixes_samples(const Net& net, const OnnxGraph& graph) {
  Net larger(net.model, {net.grain.rows + 1}, net.mode);
  add_onnx_graph(larger);
  auto others = reduction_lengths(larger.graph);
  for (const auto& [layer, lengths] : reduction_lengths(net.graph)) {
    if (lengths != others[layer]) {
      return "node " + layer;
    }
  }
  if (graph.metadata.contains("lockstep.mixes_samples")) {
    return "the module";
  }
  return std::nullopt;
}

// A grain that the user chose is part of the model, as it is for batch norm.
void check_mixing(Net& net, const OnnxGraph& graph) {
  const std::optional<std::string> part = part_that_mixes_samples(net, graph);
  const Recipe& recipe = net.model.recipe();
  if (part && recipe.grain == default_grain && recipe.grain < recipe.batch && !is_accepted(graph)) {
    refuse_new_run(
        net, fmt::format("{} mixes samples or uses their number, but sees one grain of {} at a "
                         "time, not the batch; give --grain {} for the whole batch, or a --grain "
                         "other than {} to mix within grains",
                         *part, recipe.grain, recipe.batch, default_grain));
  }
}

// What the file leaves open, or shows that its exporter changed.
void check_file(Net& net, const Imported& imported) {
  for (const std::string& fault : imported.roles.faults) {
    refuse_new_run(net, fault);
  }
  std::set<std::string> doubtful;
  for (const TensorSpec& parameter : net.spec.parameters) {
    if (imported.roles.doubtful.contains(parameter.name)) {
      doubtful.insert(parameter.name);
    }
  }
  if (!doubtful.empty()) {
    refuse_new_run(net, fmt::format("the file does not say whether {} are parameters or constants; "
                                    "name the constants with --freeze. {}",
                                    some_of(doubtful), accept_advice));
  }
  const OnnxGraph& graph = imported.file.graph();
  if (graph.outputs.size() > (net.recipe.loss == Loss::output ? 2 : 1) && !is_accepted(graph)) {
    refuse_new_run(net, fmt::format("the loss reads only {}, the first of {} outputs; export the "
                                    "module with one output, or with its own loss. {}",
                                    graph.outputs[0].name, graph.outputs.size(), accept_advice));
  }
}

// A file that `export` wrote must get its samples on the scale that it was trained on.
void check_scaling(const Recipe& recipe, const OnnxGraph& graph) {
  if (graph.metadata.contains(normalizes_key) && recipe.data.normalizes()) {
    refuse("{} applies the --mean and --std of its run itself; leave them out", recipe.model.name);
  }
  if (graph.metadata.contains(divisor_key) && recipe.data.reading.divisor == 0) {
    refuse("{} was trained with --divide-by {}; give that again, or the divisor for this data",
           recipe.model.name, valid_utf8(graph.metadata.at(divisor_key)));
  }
}

ValueId build(Net& net) {
  const bool is_first = net.spec.parameters.empty();
  const ValueId output = add_onnx_graph(net);
  if (is_first) {
    const auto imported = imported_from(net.model.assets());
    net.traits.aliases = imported->roles.aliases;
    std::ranges::copy(imported->roles.warnings, std::back_inserter(net.traits.warnings));
    check_mixing(net, imported->file.graph());
    check_file(net, *imported);
    check_scaling(net.model.recipe(), imported->file.graph());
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
  if (recipe.class_axis > 0 && (recipe.loss != Loss::cross_entropy || reads_text(recipe))) {
    refuse("--class-axis is for cross-entropy on arrays; leave it out");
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
          .options = {"context", "tokens", "tokenizer", "vocabulary", "held-out", "class-axis"},
          .build = importing::build,
          .resolve = importing::resolve,
          .add_assets = importing::add_onnx_assets,
          .amend_needs = importing::amend_needs,
          .adapt_weights = importing::adapt_onnx_weights};
}

}  // namespace lockstep
