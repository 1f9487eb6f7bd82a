// A RunRecord as text, for files and for broadcasts.

#include <map>
#include <nlohmann/json.hpp>

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/ini.hpp"
#include "lockstep/formats/schema_json.hpp"

namespace lockstep {

// These member names are the JSON keys. A renamed member would silently lose its stored value.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Departure, step, text)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(FilesDigest::Group, stamp, hash, weighted_hash)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(FilesDigest, files, groups, copies)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SampleShapes, input, output)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LossScale, scale, clean_updates, skipped_steps, failed_forwards)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ParameterState, name, updates, magnitude)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RecentRange, seen, first, lows, highs)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(AlertMemory, loss, gradient_norm, spreads, raised_step,
                                   outside_step, has_named_layer)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ValidationRules, metrics, best_by, best_is_highest, patience,
                                   every, is_by_epoch)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RunRecord, step, total_steps, shapes, data_samples,
                                   data_fingerprint, data_files, machine_fingerprint, kernel_plans,
                                   departures, validation_data, validation_fingerprint,
                                   validation_files, relative_paths, keep, kept_up_to,
                                   validated_step, best_step, best_loss, loss_scale, parameters,
                                   alerts, validation, best_value, improved_step, improved_value)

namespace {

Recipe parse_recipe(const std::string& text, const std::string& origin) {
  Recipe recipe;
  std::map<std::string, Setting> settings;
  for (SettingGroup& group : recipe_settings(recipe)) {
    for (Setting& setting : group.settings) {
      settings[setting.name] = setting;
    }
  }
  for (const IniLine& line : parse_ini(text, origin)) {
    if (!settings.contains(line.name)) {
      throw NewerFormat(ExitCode::bad_input,
                        fmt::format("{} uses --{}, which this lockstep does not have; use the "
                                    "release that wrote it, or a later one",
                                    origin, line.name));
    }
    settings[line.name].parse(line.value);
  }
  return recipe;
}

}  // namespace

std::string recipe_text(const Recipe& recipe) {
  std::string text;
  for (const OptionValue& option : recipe_values(recipe)) {
    text += option.value.empty() ? "" : ini_line(option.name, option.value);
  }
  return text;
}

std::string record_json(const RunRecord& record) {
  nlohmann::json keys = record;
  keys["schema"] = nlohmann::json::parse(schema_json(record.schema));
  return keys.dump(1, ' ', false, nlohmann::json::error_handler_t::replace);
}

RunRecord parse_record(const std::string& json, const std::string& recipe,
                       const std::string& origin) {
  RunRecord record;
  try {
    // A key that a file lacks keeps its default, so adding one needs no new format version.
    nlohmann::json keys = record;
    keys.merge_patch(nlohmann::json::parse(json));
    keys.get_to(record);
    record.schema = parse_schema(keys.value("schema", nlohmann::json::array()).dump(), origin);
  } catch (const nlohmann::json::exception& error) {
    refuse("{} is no lockstep checkpoint: its /run is unreadable ({})", origin, error.what());
  }
  record.recipe = parse_recipe(recipe, origin);
  return record;
}

void broadcast_record(World& world, RunRecord& record) {
  std::string json = record_json(record);
  std::string recipe = recipe_text(record.recipe);
  world.broadcast(json);
  world.broadcast(recipe);
  Assets assets = std::move(record.assets);
  record = parse_record(json, recipe, "the checkpoint");
  std::string names;
  for (const auto& [name, bytes] : assets) {
    names += (names.empty() ? "" : "\n") + name;
  }
  world.broadcast(names);
  for (const std::string& name : split(names, '\n')) {
    world.broadcast(record.assets[name] = std::move(assets[name]));
  }
}

}  // namespace lockstep
