// What a new run takes over from the weights of --init-from, so that they keep their meaning.

#include <algorithm>

#include "checkpoint/saved_weights.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep {
namespace {

bool is_same_architecture(const ModelRecipe& trained, const ModelRecipe& recipe) {
  return !recipe.is_file() && lower_case(trained.name) == lower_case(recipe.name);
}

void take_unstated(const std::vector<std::string>& options, Recipe trained, Recipe& recipe) {
  for (const std::string& name : options) {
    const Setting own = recipe_setting(recipe, name);
    const std::string value = recipe_setting(trained, name).print();
    if (own.print().empty() && !value.empty()) {
      own.parse(value);
    }
  }
}

// Other heads fit the same tensors, and compute nonsense from them.
void check_heads(const Recipe& trained, const Recipe& recipe) {
  const int64_t heads = trained.model.text.heads;
  if (heads > 0 && recipe.model.text.heads > 0 && recipe.model.text.heads != heads) {
    refuse("--heads is {0}, but the weights of {1} were trained with {2}; give --heads {2}",
           recipe.model.text.heads, recipe.model.init_from, heads);
  }
}

// Samples on another scale may be normalised already, or may still need the weights' --mean.
void check_normalisation(const WeightDescription& weights, const Recipe& recipe) {
  const Field* samples = find_field(weights.schema, samples_field);
  const double divisor = recipe.data.reading.divisor;
  if (weights.recipe.data.normalizes() && !recipe.data.normalizes() && divisor > 0 &&
      (samples == nullptr || !samples->stored_dtype || samples->divisor != divisor)) {
    Recipe trained = weights.recipe;
    std::string options;
    for (const std::string& name : inherited_data_options) {
      const std::string value = recipe_setting(trained, name).print();
      options += value.empty() ? "" : fmt::format(" --{} {}", name, value);
    }
    refuse(
        "the weights of {0} were trained with{1}, and --divide-by sets another scale; give{1} to "
        "apply that next, or --mean 0 --std 1 if the samples are normalised already",
        recipe.model.init_from, options);
  }
}

Schema inherited_schema(const WeightDescription& weights, const Recipe& recipe) {
  const ModelRecipe& model = recipe.model;
  const bool has_other_loss = weights.recipe.model.loss != model.loss;
  if (has_other_loss && model.loss == Loss::cross_entropy && !model.replace_head &&
      model.classes == 0 && !model.is_file() && !weights.recipe.model.is_file()) {
    Recipe trained = weights.recipe;
    refuse(
        "the weights of {0} were trained with --loss {1}; give --loss {1}, or for classes "
        "--replace-head, or --classes if its outputs are their scores",
        model.init_from, recipe_setting(trained, "loss").print());
  }
  Schema schema = weights.schema;
  // A captured model has no --replace-head, so its classes are always those of the new data.
  const bool has_new_targets = model.replace_head || has_other_loss || model.is_captured();
  std::erase_if(schema,
                [&](const Field& field) { return field.role == Role::target && has_new_targets; });
  for (Field& field : schema) {
    // These describe the old files, and not what the weights mean.
    field.array.clear();
    field.axes.clear();
    // One target has no order to get wrong, so its column may be given a new name.
    if (field.role == Role::target && field.columns.size() == 1 &&
        !recipe.data.reading.label_columns.empty()) {
      field.columns.clear();
    }
  }
  return schema;
}

// A run on raw token ids has no real tokenizer, so the new recipe may name one.
Assets inherited_tokenizer(const Assets& tokenizer, const TextRecipe& text) {
  const bool is_replaced = !tokenizer.empty() && tokenizer.at(tokenizer_kind_asset) == "ids" &&
                           (!text.tokenizer.empty() || text.tokens == "bytes");
  return is_replaced ? Assets() : tokenizer;
}

// Checkpoint formats 1 and 2 kept a column's name in lower case, with blanks for _ and -.
bool is_same_column(const Column& trained, const Column& found) {
  const auto plain = [](const std::string& name) {
    std::string text = lower_case(name);
    std::ranges::replace(text, '_', ' ');
    std::ranges::replace(text, '-', ' ');
    return text;
  };
  return (trained.name.empty() || found.name.empty() || plain(trained.name) == plain(found.name)) &&
         trained.categories == found.categories;
}

// A table's reader orders the columns by name, but those of a packed file are fixed.
void check_inherited_columns(const Field& trained, const Field& found, const Recipe& recipe) {
  if (trained.columns.empty() || found.columns.empty()) {
    return;
  }
  const auto [old, other] = std::ranges::mismatch(trained.columns, found.columns, is_same_column);
  if (old == trained.columns.end() || other == found.columns.end()) {
    return;
  }
  if (trained.role == Role::target) {
    refuse(
        "{} has the target column {} where the weights of {} predict {}; list their targets in "
        "order as --label-column, or add --replace-head",
        recipe.data.path, excerpt(other->name), recipe.model.init_from, excerpt(old->name));
  }
  refuse(
      "the column {} of {} differs in name or categories from {}, which the weights of {} take "
      "there; give --data the table itself, whose columns are matched by name",
      excerpt(other->name), recipe.data.path, excerpt(old->name), recipe.model.init_from);
}

// Linear layers flatten a sample, so they would take any shape with as many values.
void check_inherited_shape(const Field& trained, const Field& found, const Recipe& recipe) {
  Shape before = trained.shape;
  Shape after = found.shape;
  std::erase(before, 1);
  std::erase(after, 1);
  const ReadingOptions& reading = recipe.data.reading;
  const bool is_stated = !reading.axes.empty() || !reading.sample_shape.empty();
  if (!recipe.model.hidden.empty() && !is_stated && before.size() > 1 && after.size() > 1 &&
      before != after && element_count(before) == element_count(after)) {
    refuse(
        "{} has samples of shape {}, but the weights of {} were trained on {}; give --data-layout "
        "if the axes are in another order, or else --sample-shape",
        recipe.data.path, shape_text(found.shape), recipe.model.init_from,
        shape_text(trained.shape));
  }
}

// For a head whose classes have only numbers. Stating --classes says that the order is the same.
void check_numbered_classes(const Field& trained, const Field& found, const Recipe& recipe) {
  const bool keeps_order = recipe.model.classes > 0;
  for (int64_t i = 0; i < std::ssize(found.classes) && !keeps_order; ++i) {
    if (found.classes[i] != std::to_string(trained.label_offset + i)) {
      refuse(
          "{} has the class {}, but the classes of {} have only numbers; add --replace-head, or "
          "--classes {} if the sorted names are its classes in order",
          recipe.data.path, excerpt(found.classes[i]), recipe.model.init_from,
          found.classes.size());
    }
  }
  const bool starts_at_zero = keeps_order && found.low == 0;
  if (found.classes.empty() && trained.label_offset != 0 && found.label_offset == 0 &&
      !starts_at_zero) {
    refuse(
        "the labels of {0} started at {1}; give --label-offset {1} if those of {2} do too, "
        "--classes if they number the same classes from 0, or --replace-head for other classes",
        recipe.model.init_from, trained.label_offset, recipe.data.path);
  }
}

}  // namespace

Inheritance inherit_from_weights(World& world, Recipe& recipe) {
  RunRecord inherited;
  world.on_root([&] {
    if (recipe.model.init_from.empty()) {
      return;
    }
    const WeightDescription weights = describe_weights(recipe.model);
    check_heads(weights.recipe, recipe);
    check_normalisation(weights, recipe);
    inherited.recipe = weights.recipe;
    if (weights.recipe.model.name.empty()) {
      inherited.recipe.model.name = recipe.model.name;
    }
    inherited.schema = inherited_schema(weights, recipe);
    inherited.assets = inherited_tokenizer(weights.tokenizer, recipe.model.text);
  });
  broadcast_record(world, inherited);
  keep_inherited_options(inherited.recipe, recipe);
  return {inherited.assets, inherited.schema, true};
}

void keep_inherited_options(const Recipe& stored, Recipe& recipe) {
  if (recipe.model.init_from.empty()) {
    return;
  }
  if (is_same_architecture(stored.model, recipe.model)) {
    take_unstated(inherited_model_options, stored, recipe);
  }
  take_unstated(inherited_data_options, stored, recipe);
}

void check_inherited_schema(const Schema& trained, const Schema& found, const Recipe& recipe) {
  for (const Field& field : found) {
    const Field* old = find_field(trained, field.name);
    if (old == nullptr || recipe.data.is_synthetic()) {
      continue;
    }
    check_inherited_columns(*old, field, recipe);
    if (field.role == Role::input) {
      check_inherited_shape(*old, field, recipe);
    } else if (is_integer(field.dtype) && old->classes.empty()) {
      check_numbered_classes(*old, field, recipe);
    }
  }
}

}  // namespace lockstep
