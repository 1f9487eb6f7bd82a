// An export's description of its weights, as the text that safetensors' metadata can hold.

#include <algorithm>
#include <boost/algorithm/hex.hpp>

#include "checkpoint/saved_weights.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/schema_json.hpp"

namespace lockstep {
namespace {

// The prefix avoids the keys of other programs.
std::string note_key(const std::string& name) {
  return "lockstep." + name;
}

std::vector<Setting> noted_settings(Recipe& recipe) {
  std::vector<Setting> settings = {recipe_setting(recipe, "model"), recipe_setting(recipe, "loss")};
  for (const auto* names : {&inherited_model_options, &inherited_data_options}) {
    for (const std::string& name : *names) {
      settings.push_back(recipe_setting(recipe, name));
    }
  }
  return settings;
}

// Empty if the text is not pairs of hex digits.
std::string bytes_of_hex(const std::string& digits) {
  try {
    return boost::algorithm::unhex(digits);
  } catch (const boost::algorithm::hex_decode_error&) {
    return {};
  }
}

Assets noted_tokenizer(const WeightNotes& notes, const std::string& origin) {
  const auto kind = notes.find(note_key(tokenizer_kind_asset));
  const auto digits = notes.find(note_key(tokenizer_asset));
  if (kind == notes.end()) {
    return {};
  }
  const std::string content = digits == notes.end() ? "" : bytes_of_hex(digits->second);
  if (content.empty()) {
    refuse("the tokenizer in the metadata of {} is damaged; export the run again", origin);
  }
  return {{tokenizer_kind_asset, kind->second}, {tokenizer_asset, content}};
}

}  // namespace

Setting recipe_setting(Recipe& recipe, const std::string& name) {
  for (const SettingGroup& group : recipe_settings(recipe)) {
    if (const auto found = std::ranges::find(group.settings, name, &Setting::name);
        found != group.settings.end()) {
      return *found;
    }
  }
  fail("a recipe has no option --{}", name);
}

WeightNotes weight_notes(const RunRecord& record) {
  Recipe recipe = record.recipe;
  if (recipe.model.is_file()) {
    // An export is shared, so it holds no path.
    recipe.model.name = recipe.model.is_onnx() ? "FILE.onnx" : "FILE.lockstep";
  }
  WeightNotes notes = {{note_key("schema"), schema_json(record.schema)}};
  for (const Setting& setting : noted_settings(recipe)) {
    if (!setting.print().empty()) {
      notes[note_key(setting.name)] = setting.print();
    }
  }
  if (record.assets.contains(tokenizer_kind_asset) && record.assets.contains(tokenizer_asset)) {
    notes[note_key(tokenizer_kind_asset)] = record.assets.at(tokenizer_kind_asset);
    // Metadata must be text, and a SentencePiece model is binary.
    notes[note_key(tokenizer_asset)] =
        boost::algorithm::hex_lower(record.assets.at(tokenizer_asset));
  }
  return notes;
}

std::optional<WeightDescription> parse_weight_notes(const WeightNotes& notes,
                                                    const std::string& origin) {
  const auto is_ours = [](const auto& note) { return note.first.starts_with(note_key("")); };
  if (std::ranges::none_of(notes, is_ours)) {
    return std::nullopt;
  }
  WeightDescription description;
  description.recipe.model.name.clear();  // exports of earlier releases do not name it
  description.tokenizer = noted_tokenizer(notes, origin);
  try {
    for (const Setting& setting : noted_settings(description.recipe)) {
      if (const auto note = notes.find(note_key(setting.name)); note != notes.end()) {
        setting.parse(note->second);
      }
    }
  } catch (const Error& error) {
    refuse("the metadata of {} is damaged ({}); export the run again", origin, error.what());
  }
  if (const auto note = notes.find(note_key("schema")); note != notes.end()) {
    description.schema = parse_schema(note->second, origin);
    const bool has_own_names = description.recipe.model.is_captured();
    if (description.schema.empty() ||
        (!has_own_names && description.schema[0].name != samples_field)) {
      refuse("the schema in {} is damaged: it has no samples; export the run again", origin);
    }
  }
  return description;
}

}  // namespace lockstep
