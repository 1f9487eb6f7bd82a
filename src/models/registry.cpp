#include "lockstep/models/registry.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"
#include "lockstep/import/aten/captured.hpp"
#include "lockstep/import/onnx/onnx.hpp"
#include "models/architectures.hpp"

namespace lockstep {
namespace {

const Architecture& architecture_of(const ModelRecipe& recipe) {
  static const Architecture onnx = onnx_architecture();
  static const Architecture captured = captured_architecture();
  static const std::vector<Architecture> built_in = {
      mlp_architecture(),      cnn_architecture(),         mobilenet_architecture(),
      resnet_architecture(20), resnet_architecture(18),    resnet_architecture(50),
      gpt_architecture(),      transformer_architecture(), bruno_architecture(),
  };
  if (recipe.is_file()) {
    return recipe.is_onnx() ? onnx : captured;
  }
  std::vector<std::string> names(built_in.size());
  std::ranges::transform(built_in, names.begin(), &Architecture::name);
  names.insert(names.end(), {"FILE.lockstep", "FILE.onnx"});
  return built_in.at(parse_choice("model", recipe.name, names));
}

}  // namespace

Model make_model(const Recipe& recipe, SampleShapes shapes, Assets assets) {
  return {architecture_of(recipe.model), recipe, std::move(shapes), std::move(assets)};
}

void resolve_model(ModelRecipe& recipe) {
  const Architecture& architecture = architecture_of(recipe);
  if (!recipe.is_file()) {
    recipe.name = architecture.name;
    if (recipe.loss == Loss::output) {
      refuse("--loss output is for an ONNX graph that computes its own loss, not for {}",
             recipe.name);
    }
  }
  for (const Setting& setting : architecture_settings(recipe)) {
    if (!setting.print().empty() && std::ranges::count(architecture.options, setting.name) == 0) {
      refuse("--model {} has no option --{}; leave it out", recipe.name, setting.name);
    }
  }
  if (architecture.resolve != nullptr) {
    architecture.resolve(recipe);
  }
}

void add_model_assets(const ModelRecipe& recipe, Assets& assets) {
  if (const auto add = architecture_of(recipe).add_assets) {
    add(recipe, assets);
  }
}

DataNeeds data_needs(const ModelRecipe& recipe, const Assets& assets) {
  const bool has_labels = recipe.loss == Loss::cross_entropy;
  const Architecture& architecture = architecture_of(recipe);
  DataNeeds needs = {.samples = architecture.samples,
                     .targets = has_labels ? TargetKind::classes : TargetKind::values,
                     .classes = recipe.classes};
  if (architecture.amend_needs != nullptr) {
    architecture.amend_needs(recipe, assets, needs);
  }
  return needs;
}

}  // namespace lockstep
