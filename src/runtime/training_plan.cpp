#include "lockstep/runtime/training_plan.hpp"

#include <utility>

#include "lockstep/core/error.hpp"
#include "lockstep/models/registry.hpp"

namespace lockstep {
namespace {

DataRequest request_for(const Recipe& recipe, const Assets& assets, DataUse use) {
  const DataNeeds needs = data_needs(recipe.model, assets);
  return {.recipe = recipe.data,
          .use = use,
          .targets = needs.targets,
          .seed = static_cast<uint64_t>(recipe.seed),
          .classes = needs.classes,
          .input_shape = needs.input_shape,
          .assets = assets,
          .samples = needs.samples,
          .text = recipe.model.text,
          .grain = recipe.grain,
          .sequence_length = recipe.model.flow.sequence_length,
          .binary_targets = recipe.model.loss == Loss::binary_cross_entropy,
          .integer_targets = needs.integer_targets,
          .input_dtype = needs.input_dtype};
}

}  // namespace

TrainingPlan make_plan(Recipe recipe, std::unique_ptr<Dataset> data, Assets assets) {
  const DataInfo& info = data->info();
  const DataNeeds needs = data_needs(recipe.model, assets);
  SampleShapes shapes = {info.input_shape, info.target_shape};
  if (needs.samples != SampleKind::arrays) {
    shapes.output = {info.classes > 0 ? info.classes : info.targets_per_sample};
  } else if (needs.targets == TargetKind::classes) {
    if (needs.classes == 0 && info.classes < 2) {
      refuse("every label in {} is the same class; check the labels, or give --classes",
             recipe.data.path);
    }
    recipe.model.classes = needs.classes > 0 ? needs.classes : info.classes;
    shapes.output = {recipe.model.classes};
  }
  assets.insert(info.assets.begin(), info.assets.end());
  Model model = make_model(recipe, shapes, std::move(assets));
  const Batches batches(recipe, info.samples);
  LearningRate lr(recipe.lr, batches);
  return {std::move(recipe), std::move(data), std::move(model), batches, std::move(lr)};
}

TrainingPlan open_plan(const Recipe& recipe, Assets assets) {
  if (recipe.data.path.empty()) {
    refuse("no data is named; give --data PATH, or --data synthetic to try things out");
  }
  add_model_assets(recipe.model, assets);
  std::unique_ptr<Dataset> data = open_dataset(request_for(recipe, assets, DataUse::training));
  return make_plan(recipe, std::move(data), std::move(assets));
}

std::unique_ptr<Dataset> open_matching_data(const Recipe& recipe, const Model& model,
                                            const std::vector<std::string>& class_names,
                                            const std::vector<std::string>& feature_names,
                                            DataUse use) {
  const SampleShapes& shapes = model.shapes();
  DataRequest request = request_for(recipe, model.assets(), use);
  request.class_names = class_names;
  request.feature_names = feature_names;
  request.input_shape = shapes.input;
  std::unique_ptr<Dataset> data = open_dataset(request);
  const bool has_values = request.targets == TargetKind::values && use != DataUse::prediction;
  if (has_values && data->info().target_shape != shapes.output) {
    refuse("the targets of {} are {}, but the model's output is {}", recipe.data.path,
           shape_text(data->info().target_shape), shape_text(shapes.output));
  }
  return data;
}

}  // namespace lockstep
