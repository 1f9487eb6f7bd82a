#include "lockstep/monitor/monitor.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "lockstep/core/error.hpp"
#include "lockstep/core/stopwatch.hpp"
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

// NaN for weights that were all zero.
double ratio_of_norms(double squared_change, double squared_weights) {
  return squared_weights > 0 ? std::sqrt(squared_change / squared_weights) : NAN;
}

// Adds the options' thresholds for this name to `own`. The result is sorted and has no repeats.
std::vector<double> thresholds_for(const std::string& name, const MonitorOptions& options,
                                   const std::vector<double>& own = {}) {
  std::set all(own.begin(), own.end());
  for (const Thresholds& chosen : options.thresholds) {
    if (glob_matches(chosen.pattern, name)) {
      all.insert(chosen.values.begin(), chosen.values.end());
    }
  }
  return {all.begin(), all.end()};
}

void describe(ParameterSummary& summary, const OrderStatistics& order,
              const std::vector<double>& thresholds) {
  summary.least = order.least;
  summary.median = order.median;
  summary.greatest = order.greatest;
  for (size_t i = 0; i < thresholds.size(); ++i) {
    summary.above.push_back({thresholds[i], order.above[i]});
  }
}

ParameterSummary summarise_view(const ParameterView& view, std::span<const float> values,
                                const MonitorOptions& options) {
  std::vector<float> shown(values.size());
  std::ranges::transform(values, shown.begin(), view.transform);
  std::vector<float> scratch(values.size());
  const std::vector<double> thresholds = thresholds_for(view.name, options, view.thresholds);
  ParameterSummary summary = {.name = view.name, .is_view = true};
  describe(summary, order_statistics(shown, thresholds, scratch), thresholds);
  return summary;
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

Monitor::Monitor(const MonitorOptions& options, Device& device, const TrainingPlan& plan,
                 AlertMemory& memory)
    : options_(options), device_(device), plan_(plan), memory_(memory) {
  const std::vector<ParameterView>& views = plan.model.traits().views;
  for (const TensorSpec& parameter : plan.model.spec().parameters) {
    const bool has_view = std::ranges::count(views, parameter.name, &ParameterView::parameter) > 0;
    requests_.push_back({thresholds_for(parameter.name, options), has_view});
  }
}

// Layers change fastest at the start, so the alerts sample more steps there than are logged.
StatsScope Monitor::stats(int64_t step) const {
  const bool is_early = step <= 8 || std::has_single_bit(static_cast<uint64_t>(step));
  if (step % options_.every != 0 && !is_early && !is_alerting()) {
    return StatsScope::off;
  }
  return options_.whole_maps ? StatsScope::whole : StatsScope::centre;
}

bool Monitor::logs_parameters(int64_t step) const {
  return step % options_.every == 0 || (is_alerting() && step == memory_.raised_step + 1);
}

// A learning rate can be so high that the next loss is already NaN, so the first update is
// measured. So is the second, because a warm-up's first learning rate is 0.
bool Monitor::measures_update(int64_t step) const {
  return step <= 2 || logs_parameters(step);
}

void Monitor::before(int64_t step) {
  const Stopwatch stopwatch;
  if (measures_update(step)) {
    device_.mark_parameters();
  }
  seconds_before_ = stopwatch.seconds();
}

void Monitor::after(StepReport& report) {
  const Stopwatch stopwatch;
  const int64_t step = report.step;
  const bool was_alerting = is_alerting();
  const bool was_due = logs_parameters(step);
  const double update_ratio = measures_update(step) ? summarise_parameters(report) : NAN;

  // A --gradient-factor changes at this step, so the norm's old range no longer applies.
  if (std::ranges::count(plan_.recipe.gradient_factors, step - 1, &GroupFactor::from) > 0) {
    memory_.gradient_norm = {};
  }
  report.alert = check_alerts(memory_, report, update_ratio, plan_.batches.samples_in(0),
                              plan_.recipe.model.loss != Loss::mse);
  if (report.alert && !was_alerting && !report.skipped && report.gradient_norm > 0) {
    report.alert->text += "; the largest gradient is that of " + largest_gradient();
  }

  if (!was_due && !report.alert) {
    report.parameters.clear();
  }
  if (!was_due && !report.alert && !was_alerting) {
    report.activations.clear();
  }
  report.seconds.compute += seconds_before_ + stopwatch.seconds();
}

// Fills in report.parameters, and returns the update ratio of the whole model.
double Monitor::summarise_parameters(StepReport& report) {
  const std::vector<ParameterStatistics> measured = device_.measure_parameters(requests_);
  double all_changes = 0;
  double all_weights = 0;
  for (size_t i = 0; i < measured.size(); ++i) {
    const std::string& name = plan_.model.spec().parameters[i].name;
    const ParameterStatistics& statistics = measured[i];
    all_changes += statistics.squared_change;
    all_weights += statistics.squares_before;
    const double gradient = std::sqrt(statistics.gradient_squares);
    report.parameters.push_back(
        {.name = name,
         .gradient_norm = report.skipped ? NAN : gradient * report.gradient_unit,
         .update_ratio = ratio_of_norms(statistics.squared_change, statistics.squares_before),
         .least = NAN,
         .median = NAN,
         .greatest = NAN});
    if (std::isnan(statistics.squared_change)) {
      continue;
    }
    describe(report.parameters.back(), statistics.order, requests_[i].thresholds);
    for (const ParameterView& view : plan_.model.traits().views) {
      if (view.parameter == name) {
        report.parameters.push_back(summarise_view(view, statistics.values, options_));
      }
    }
  }
  return ratio_of_norms(all_changes, all_weights);
}

// The name of the parameter whose gradient had the largest norm in the last step.
std::string Monitor::largest_gradient() {
  const std::vector<double>& squares = device_.gradient_squares();
  return plan_.model.spec().parameters[std::ranges::max_element(squares) - squares.begin()].name;
}

}  // namespace lockstep
