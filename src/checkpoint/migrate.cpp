// Brings a checkpoint of an earlier format up to the current one, in memory.

#include "checkpoint/migrate.hpp"

#include <nlohmann/json.hpp>
#include <set>

#include "lockstep/core/text.hpp"
#include "lockstep/data/raw_pixels.hpp"
#include "lockstep/data/tokenizer.hpp"

namespace lockstep {
namespace {

// Several targets came in the order of --label-column, which may have named them.
std::vector<Column> named_targets(const std::vector<std::string>& label_columns) {
  std::vector<Column> columns;
  for (const std::string& name : label_columns) {
    const bool is_position = name.find_first_not_of("0123456789") == std::string::npos ||
                             lower_case(name) == "first" || lower_case(name) == "last";
    if (is_position || label_columns.size() == 1) {
      return {};
    }
    columns.push_back({.name = lower_case(name)});
  }
  return columns;
}

// Formats 1 and 2 had one input and one target, and kept only these names.
Schema schema_from_names(const RunRecord& record, const nlohmann::json& keys) {
  using Names = std::vector<std::string>;
  Field samples = {.name = samples_field, .shape = record.shapes.input};
  Field targets = {.name = targets_field, .role = Role::target};
  if (const auto kind = record.assets.find(tokenizer_kind_asset); kind != record.assets.end()) {
    samples.dtype = targets.dtype = DType::i32;
    samples.tokenizer = targets.tokenizer = kind->second;
    targets.shape = samples.shape;
    return {samples, targets};
  }
  for (const std::string& name : keys.value("feature_names", Names())) {
    samples.columns.push_back({.name = name});
  }
  const ReadingOptions& reading = record.recipe.data.reading;
  const bool has_labels = record.recipe.model.loss == Loss::cross_entropy;
  targets.dtype = has_labels ? DType::i32 : DType::f32;
  targets.shape = has_labels && record.shapes.output.size() == 1 ? Shape() : record.shapes.output;
  targets.columns = named_targets(reading.label_columns);
  targets.classes = keys.value("class_names", Names());
  targets.label_offset = has_labels ? reading.label_offset : 0;
  return {samples, targets};
}

// They counted the updates of the whole run for every tensor that had optimizer slots.
std::vector<ParameterState> parameters_with_slots(const Checkpoint& checkpoint) {
  const std::string prefix = "optimizer/";
  std::set<std::string> names;
  for (const LazyTensor& tensor : checkpoint.state) {
    if (const std::string& name = tensor.name; name.starts_with(prefix)) {
      names.insert(name.substr(prefix.size(), name.rfind('.') - prefix.size()));
    }
  }
  std::vector<ParameterState> parameters;
  parameters.reserve(names.size());
  for (const std::string& name : names) {
    parameters.push_back(
        {name, checkpoint.record.step - checkpoint.record.loss_scale.skipped_steps});
  }
  return parameters;
}

}  // namespace

void migrate(Checkpoint& checkpoint, const std::string& run_json) {
  if (checkpoint.format < 3) {
    checkpoint.record.schema =
        schema_from_names(checkpoint.record, nlohmann::json::parse(run_json));
    checkpoint.record.parameters = parameters_with_slots(checkpoint);
    checkpoint.record.assets[raw_pixels_asset] = "1";
  }
  if (RunRecord& record = checkpoint.record; checkpoint.format < 4) {
    record.best_value = record.improved_value = record.best_loss;
    record.improved_step = record.best_step;
    if (record.recipe.data.augmentation.crop == Augmentation::Crop::resized) {
      record.assets[centre_crops_asset] = "1";
    }
  }
}

}  // namespace lockstep
