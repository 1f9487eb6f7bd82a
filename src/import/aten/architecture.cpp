// The architecture of a captured model: what it needs of the recipe and of the data.

#include "import/aten/assets.hpp"
#include "import/aten/step_importer.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/safetensors.hpp"
#include "lockstep/import/aten/captured.hpp"

namespace lockstep::aten {
namespace {

void need_fields(const ModelRecipe& /*recipe*/, const Assets& assets, DataNeeds& needs) {
  const auto captured = captured_from(assets);
  const std::vector<FieldEntry>& fields = captured->description.fields;
  const std::vector<bool> is_input = fields_of_prediction(captured->description);
  for (const Role role : {Role::input, Role::target}) {
    for (size_t i = 0; i < fields.size(); ++i) {
      if (is_input[i] == (role == Role::input)) {
        needs.fields.push_back({.name = fields[i].name,
                                .role = role,
                                .dtype = fields[i].dtype,
                                .shape = fields[i].shape,
                                .stored_dtype = fields[i].exported_dtype});
      }
    }
  }
  if (needs.fields.empty()) {
    refuse("the captured model takes no data; export it with an example batch");
  }
}

// The module has its own loss and dropout.
void resolve_captured(ModelRecipe& recipe) {
  const std::pair<bool, const char*> options[] = {
      {recipe.loss != Loss::cross_entropy && recipe.loss != Loss::output, "loss"},
      {recipe.classes > 0, "classes"},
      {recipe.dropout > 0, "dropout"},
      {recipe.label_smoothing > 0, "label-smoothing"}};
  for (const auto& [is_given, name] : options) {
    if (is_given) {
      refuse("--{} does not apply to {}, where the PyTorch module decides it; leave it out", name,
             recipe.name);
    }
  }
  recipe.loss = Loss::output;
}

}  // namespace
}  // namespace lockstep::aten

namespace lockstep {

Architecture captured_architecture() {
  return {.name = "captured",
          .samples = SampleKind::fields,
          .small_grain = 1,
          .build = aten::add_captured_graph,
          .resolve = aten::resolve_captured,
          .add_assets = aten::add_captured_assets,
          .amend_needs = aten::need_fields,
          .adapt_weights = aten::adapt_captured_weights};
}

int64_t captured_grain(const std::string& path) {
  const std::string text = aten::description_text(SafetensorsFile(path).metadata(), path);
  return aten::parse_description(text, path).grain;
}

std::vector<NamedTensor> captured_buffers(const Assets& assets) {
  const auto captured = aten::captured_from(assets);
  std::vector<NamedTensor> buffers;
  for (const aten::TensorEntry& entry : captured->description.tensors) {
    if (entry.role == aten::TensorEntry::Role::constant && !entry.name.starts_with("constant/")) {
      buffers.push_back({entry.name, captured->constants.at(entry.name)});
    }
  }
  return buffers;
}

}  // namespace lockstep
