// Brings a checkpoint of an earlier format up to the current one, in memory.

#include "checkpoint/migrate.hpp"

#include <nlohmann/json.hpp>
#include <set>

namespace lockstep {
namespace {

// Formats 1 and 2 had one input and one target, and kept only these names.
Schema schema_from_names(const RunRecord& record, const nlohmann::json& keys) {
  using Names = std::vector<std::string>;
  const bool has_labels = record.recipe.model.loss == Loss::cross_entropy;
  Field samples = {.name = samples_field, .shape = record.shapes.input};
  for (const std::string& name : keys.value("feature_names", Names())) {
    samples.columns.push_back({.name = name});
  }
  return {samples,
          {.name = targets_field,
           .role = Role::target,
           .dtype = has_labels ? DType::i32 : DType::f32,
           .shape = has_labels && record.shapes.output.size() == 1 ? Shape() : record.shapes.output,
           .classes = keys.value("class_names", Names()),
           .label_offset = record.recipe.data.reading.label_offset}};
}

// They counted the updates of the whole run for every tensor that had optimizer slots.
std::vector<ParameterState> parameters_with_slots(const Checkpoint& checkpoint) {
  const std::string prefix = "optimizer/";
  std::set<std::string> names;
  for (const auto& [name, tensor] : checkpoint.state) {
    if (name.starts_with(prefix)) {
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
  }
}

}  // namespace lockstep
