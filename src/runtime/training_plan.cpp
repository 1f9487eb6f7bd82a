#include "lockstep/runtime/training_plan.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "lockstep/core/error.hpp"
#include "lockstep/data/once.hpp"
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
          .extra_inputs = needs.extra_inputs,
          .input_name = needs.input_name,
          .fields = needs.fields,
          .assets = assets,
          .samples = needs.samples,
          .text = recipe.model.text,
          .grain = recipe.grain,
          .sequence_length = recipe.model.flow.sequence_length,
          .binary_targets = recipe.model.loss == Loss::binary_cross_entropy,
          .integer_targets = needs.integer_targets,
          .cross_entropy = recipe.model.loss == Loss::cross_entropy,
          .input_dtype = needs.input_dtype,
          .gives_weights = !recipe.data.reading.sample_weights.empty(),
          .counts_classes = recipe.model.balances_classes,
          .batch = recipe.batch,
          .loss_takes_partners = recipe.model.loss != Loss::output};
}

// Only the model knows how many classes it scores at each position.
void check_position_labels(const Model& model, const Schema& schema, const std::string& path) {
  const int64_t classes = model.traits().position_classes;
  const Field* labels = find_field(schema, targets_field);
  if (classes == 0 || labels == nullptr) {
    return;
  }
  if (labels->high >= static_cast<double>(classes)) {
    refuse(
        "{} has the label {}, but the model scores only the labels {} to {}; give --void-label if "
        "it marks positions without a class, or --label-offset if the labels start at 1",
        path, labels->high + static_cast<double>(labels->label_offset), labels->label_offset,
        labels->label_offset + classes - 1);
  }
  const bool is_inferred = model.recipe().data.reading.void_label == no_void_label;
  if (is_inferred && labels->void_label && *labels->void_label - labels->label_offset < classes) {
    refuse(
        "{0} has the label {1}, which could be one of the model's {2} classes or void; give "
        "--void-label {1}, or --void-label -1 to make it a class",
        path, *labels->void_label, classes);
  }
}

// As scikit-learn's: samples / (classes x count). A class without samples gets 1.
void balance_classes(ModelRecipe& model, std::vector<int64_t> counts, const std::string& path) {
  if (counts.empty()) {
    refuse(
        "--class-weights balanced counts one label for each sample of a file, which {} does not "
        "have; give the weights as numbers",
        path);
  }
  const auto samples =
      static_cast<double>(std::accumulate(counts.begin(), counts.end(), int64_t{0}));
  const auto present = static_cast<double>(std::ssize(counts) - std::ranges::count(counts, 0));
  counts.resize(model.classes);
  for (const int64_t count : counts) {
    model.class_weights.push_back(count > 0 ? samples / (present * static_cast<double>(count)) : 1);
  }
  model.balances_classes = false;
}

}  // namespace

TrainingPlan make_plan(Recipe recipe, std::unique_ptr<Dataset> data, Assets assets) {
  const DataInfo& info = data->info();
  const DataNeeds needs = data_needs(recipe.model, assets);
  const Field* targets = find_field(info.schema, targets_field);
  SampleShapes shapes = {info.schema[0].shape, targets != nullptr ? targets->shape : Shape()};
  // A packed file remembers its offset, which later files in the original numbering need.
  if (targets != nullptr && targets->label_offset != 0) {
    recipe.data.reading.label_offset = targets->label_offset;
  }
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
  if (recipe.model.balances_classes && recipe.model.loss == Loss::cross_entropy) {
    balance_classes(recipe.model, info.class_counts, recipe.data.path);
  }
  assets.insert(info.assets.begin(), info.assets.end());
  Model model = make_model(recipe, shapes, std::move(assets));
  check_position_labels(model, info.schema, recipe.data.path);
  const Batches batches(recipe, info.samples);
  LearningRate lr(recipe.lr, batches);
  return {std::move(recipe), std::move(data), std::move(model), batches, std::move(lr)};
}

TrainingPlan open_plan(const Recipe& recipe, Inheritance inherited,
                       const std::string& cache_folder) {
  if (recipe.data.path.empty()) {
    refuse("no data is named; give --data PATH, or --data synthetic to try things out");
  }
  if (recipe.model.is_file()) {
    inherited.assets = data::value_once("assets", {recipe.model.name}, [&] {
      add_model_assets(recipe.model, inherited.assets);
      return std::move(inherited.assets);
    });
  }
  DataRequest request = request_for(recipe, inherited.assets, DataUse::training);
  request.schema = std::move(inherited.schema);
  request.is_from_other_run = inherited.is_from_other_run;
  request.cache_folder = cache_folder;
  return make_plan(recipe, open_dataset(request), std::move(inherited.assets));
}

std::unique_ptr<Dataset> open_matching_data(const Recipe& recipe, const Model& model,
                                            const Schema& schema, DataUse use,
                                            const std::string& cache_folder) {
  const SampleShapes& shapes = model.shapes();
  DataRequest request = request_for(recipe, model.assets(), use);
  request.schema = schema;
  request.cache_folder = cache_folder;
  request.input_shape = shapes.input;
  const bool is_weighted = !model.recipe().data.reading.sample_weights.empty();
  if (request.gives_weights && !is_weighted) {
    refuse("this run was trained without --sample-weights, so its loss takes none; leave it out");
  }
  request.gives_weights = is_weighted;
  std::unique_ptr<Dataset> data = open_dataset(request);
  // Named fields were each compared with the model's when they were opened.
  const bool has_values = request.targets == TargetKind::values && use != DataUse::prediction &&
                          request.samples != SampleKind::fields;
  if (has_values && data->info().schema.back().shape != shapes.output) {
    refuse("the targets of {} are {}, but the model's output is {}", recipe.data.path,
           shape_text(data->info().schema.back().shape), shape_text(shapes.output));
  }
  check_position_labels(model, data->info().schema, recipe.data.path);
  return data;
}

}  // namespace lockstep
