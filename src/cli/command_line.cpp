#include "cli/command_line.hpp"

#include <algorithm>
#include <boost/program_options/options_description.hpp>
#include <boost/program_options/parsers.hpp>
#include <filesystem>
#include <set>
#include <sstream>

#include "lockstep/core/text.hpp"
#include "lockstep/data/dataset.hpp"
#include "lockstep/formats/archive.hpp"
#include "lockstep/formats/ini.hpp"
#include "lockstep/report/console.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
namespace po = boost::program_options;

constexpr unsigned help_columns = 100;

bool is_flag(const Setting& setting) {
  return setting.value_name.empty();
}

bool is_boolean_word(const std::string& word) {
  static const std::set<std::string> words = {"true", "false", "yes", "no", "on", "off", "1", "0"};
  return words.contains(lower_case(word));
}

po::options_description describe(const SettingGroup& group) {
  po::options_description options(group.title, help_columns, help_columns * 2 / 3);
  for (const Setting& setting : group.settings) {
    const std::string preset = setting.print();
    const bool shows_default = !preset.empty() && preset != "false" && preset != "0";
    const std::string text = setting.help + (shows_default ? " (default: " + preset + ")" : "");
    const std::string value_name = is_flag(setting) ? "[true|false]" : setting.value_name;
    options.add_options()(setting.name.c_str(), po::value<std::string>()->value_name(value_name),
                          text.c_str());
  }
  return options;
}

std::string help_text(const Command& command, const std::vector<SettingGroup>& groups) {
  std::ostringstream text;
  text << command.summary << "\n\nUsage:   lockstep " << command.name << ' '
       << join(command.operands, " ") << " [OPTIONS]\nExample: " << command.example << '\n';
  for (const SettingGroup& group : groups) {
    text << '\n' << describe(group);
  }
  return std::string(trimmed(text.str()));
}

}  // namespace

CommandLine::CommandLine(const Invocation& invocation, const std::vector<SettingGroup>& groups) {
  for (const SettingGroup& group : groups) {
    settings_.insert(settings_.end(), group.settings.begin(), group.settings.end());
  }
  const Command& command = invocation.command;
  invocation.world.together([&] {
    for (const std::string& argument : invocation.arguments) {
      if (argument == "--help" || argument == "-h") {
        throw Error(ExitCode::finished, help_text(command, groups));
      }
    }
    const std::vector<Assignment> arguments = read_arguments(invocation.arguments);
    const size_t max_operands = command.operands.size();
    const bool repeats = max_operands > 0 && command.operands.back().ends_with("...");
    if (operands_.size() > max_operands && !repeats) {
      refuse("{} does not know what to do with '{}'. Example: {}", command.name,
             operands_[max_operands], command.example);
    }
    if (operands_.size() < max_operands && !command.operands[operands_.size()].starts_with('[')) {
      refuse("{} needs {}. Example: {}", command.name, join(command.operands, " "),
             command.example);
    }
    if (!operands_.empty() && command.operands[0] == "[RECIPE.ini]") {
      add_layer(read_recipe(operands_[0]));
    }
    add_layer(arguments);
    apply();
  });
}

const Setting* CommandLine::find(const std::string& name) const {
  const auto found = std::ranges::find(settings_, name, &Setting::name);
  return found == settings_.end() ? nullptr : &*found;
}

std::string CommandLine::unknown_option(const std::string& name) const {
  std::vector<std::string> names(settings_.size());
  std::ranges::transform(settings_, names.begin(), &Setting::name);
  const std::string nearest = name == "learning-rate" ? "lr" : nearest_name(name, names);
  return fmt::format("unknown option '{:.80}'; the nearest is --{}, and --help lists all", name,
                     nearest);
}

std::vector<CommandLine::Assignment> CommandLine::read_arguments(
    const std::vector<std::string>& arguments) {
  const po::options_description options = describe({"", settings_});
  // A flag takes the next word only if that is a Boolean, and --json never does: a run folder
  // may be named 1. Boost itself would refuse the empty value of `--val-data=`.
  const auto read_special = [&](std::vector<std::string>& words) -> std::vector<po::option> {
    const bool is_emptied = words[0].ends_with('=');
    const std::string name = words[0].substr(0, words[0].size() - (is_emptied ? 1 : 0));
    const Setting* setting = name.starts_with("--") ? find(name.substr(2)) : nullptr;
    if (setting == nullptr || !(is_emptied || is_flag(*setting))) {
      return {};
    }
    const bool takes_next =
        !is_emptied && name != "--json" && words.size() > 1 && is_boolean_word(words[1]);
    const po::option option(setting->name, {takes_next ? words[1] : (is_emptied ? "" : "true")});
    words.erase(words.begin(), words.begin() + (takes_next ? 2 : 1));
    return {option};
  };
  namespace style = po::command_line_style;
  std::vector<po::option> parsed;
  try {
    parsed = po::command_line_parser(arguments)
                 .options(options)
                 .style(style::allow_long | style::long_allow_adjacent | style::long_allow_next)
                 .extra_style_parser(read_special)
                 .allow_unregistered()
                 .run()
                 .options;
  } catch (const po::error& error) {
    refuse("{}", error.what());
  }

  std::vector<Assignment> assignments;
  for (const po::option& option : parsed) {
    if (option.unregistered) {
      refuse("{}", unknown_option(option.string_key));
    }
    const std::string& value = option.value.at(0);
    if (option.position_key >= 0) {
      if (value.size() > 1 && value.starts_with('-') && !fs::exists(value)) {
        refuse("{}", unknown_option(value.substr(1)));
      }
      operands_.push_back(value);
    } else if (value.starts_with("--") && option.original_tokens.size() > 1) {
      refuse("--{} needs a value, but {} follows it", option.string_key, value);
    } else {
      assignments.push_back({option.string_key, value, ""});
    }
  }
  return assignments;
}

std::vector<CommandLine::Assignment> CommandLine::read_recipe(const std::string& path) const {
  std::vector<Assignment> assignments;
  for (const IniLine& line : read_ini(path)) {
    const std::string origin = fmt::format("{}, line {}: ", path, line.number);
    const Setting* setting = find(line.name);
    if (setting == nullptr) {
      refuse("{}{}", origin, unknown_option(line.name));
    }
    const bool is_input = setting->value_name == "PATH" || setting->value_name == "FILE" ||
                          (line.name == "model" && ModelRecipe{.name = line.value}.is_file());
    assignments.push_back(
        {line.name,
         is_input ? with_absolute_paths(line.value, fs::path(path).parent_path()) : line.value,
         origin});
  }
  return assignments;
}

// A layer is the recipe file or the arguments, and the later one overrides. Within a layer, a
// repeated option overrides too, except that globs accumulate.
void CommandLine::add_layer(const std::vector<Assignment>& layer) {
  std::vector<Assignment> merged;
  for (const Assignment& assignment : layer) {
    const std::string rival = alternative_option(assignment.name);
    if (std::ranges::count(merged, rival, &Assignment::name) > 0) {
      refuse("{}--{} and --{} say the same thing; give only one", assignment.origin, rival,
             assignment.name);
    }
    const auto earlier = std::ranges::find(merged, assignment.name, &Assignment::name);
    if (earlier == merged.end()) {
      merged.push_back(assignment);
    } else if (find(assignment.name)->value_name.starts_with("GLOB")) {
      earlier->value += "," + assignment.value;
    } else {
      *earlier = assignment;
    }
  }
  assignments_.insert(assignments_.end(), merged.begin(), merged.end());
}

bool CommandLine::has(const std::string& option) const {
  return std::ranges::count(assignments_, option, &Assignment::name) > 0;
}

bool CommandLine::has_argument(const std::string& option) const {
  return std::ranges::any_of(assignments_, [&](const Assignment& assignment) {
    return assignment.name == option && assignment.origin.empty();
  });
}

void CommandLine::apply() const {
  for (const Assignment& assignment : assignments_) {
    try {
      find(assignment.name)->parse(assignment.value);
    } catch (const Error& error) {
      refuse("{}{}", assignment.origin, error.what());
    }
  }
}

Setting raw_weights_setting(bool& raw) {
  return flag_setting("raw-weights", raw,
                      "take the trained weights, not their --ema-decay average");
}

Setting json_setting(bool& json) {
  return flag_setting("json", json, "print one JSON object on standard output");
}

Checkpoint open_run_and_warn(const std::string& path, std::vector<std::string>* damaged) {
  std::vector<std::string> faults;
  Checkpoint checkpoint = open_run(path, faults);
  for (const std::string& fault : faults) {
    print_warning(fault + "; using an older checkpoint");
  }
  if (damaged != nullptr) {
    *damaged = faults;
  }
  return checkpoint;
}

}  // namespace lockstep
