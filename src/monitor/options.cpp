#include "lockstep/monitor/options.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

// Names from ONNX files may hold colons, so '@' separates the pattern from the numbers.
Thresholds parse_thresholds(const std::string& text) {
  const size_t at = text.rfind('@');
  Thresholds parsed;
  if (at != std::string::npos) {
    parsed.pattern = trimmed(text.substr(0, at));
    for (const std::string& number : split(text.substr(at + 1), ':')) {
      parsed.values.push_back(parse_number("monitor-above", number, any_number));
    }
  }
  if (parsed.pattern.empty() || parsed.values.empty()) {
    refuse(
        "--monitor-above takes GLOB@X or GLOB@X:Y, as in 'bn*.weight@0.5:1,fc1.bias@0', not '{}'",
        text);
  }
  return parsed;
}

std::string thresholds_text(const Thresholds& thresholds) {
  std::vector<std::string> numbers(thresholds.values.size());
  std::ranges::transform(thresholds.values, numbers.begin(), number_text);
  return thresholds.pattern + "@" + join(numbers, ":");
}

Setting thresholds_setting(std::vector<Thresholds>& field) {
  const auto parse = [&field](const std::string& text) {
    field.clear();
    for (const std::string& entry : split(text, ',')) {
      field.push_back(parse_thresholds(entry));
    }
  };
  const auto print = [&field] {
    std::vector<std::string> entries(field.size());
    std::ranges::transform(field, entries.begin(), thresholds_text);
    return join(entries, ",");
  };
  return {"monitor-above", "GLOB@X:Y,...",
          "count the values above X, and above Y, in the parameters that match", parse, print};
}

}  // namespace

SettingGroup monitor_settings(MonitorOptions& options) {
  return {"Monitoring (free to change on every restart)",
          {integer_setting("monitor-every", options.every, {0, 1e12},
                           "steps between statistics of layers and parameters; 0 turns them and "
                           "the alerts off"),
           flag_setting("monitor-whole-maps", options.whole_maps,
                        "read every pixel of a feature map, not only its centre"),
           thresholds_setting(options.thresholds)}};
}

void check_thresholds(const MonitorOptions& options, const Model& model) {
  std::vector<std::string> names;
  for (const TensorSpec& parameter : model.spec().parameters) {
    names.push_back(parameter.name);
  }
  for (const ParameterView& view : model.traits().views) {
    if (std::ranges::count(names, view.parameter) > 0) {
      names.push_back(view.name);
    }
  }
  for (const Thresholds& thresholds : options.thresholds) {
    const auto matches = [&](const auto& name) { return glob_matches(thresholds.pattern, name); };
    if (std::ranges::none_of(names, matches)) {
      refuse("--monitor-above '{}' matches no trained parameter; the model has {}",
             thresholds.pattern, join(names, ", "));
    }
  }
}

}  // namespace lockstep
