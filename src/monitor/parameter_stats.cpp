#include "lockstep/monitor/parameter_stats.hpp"

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>
#include <utility>

#include "lockstep/core/text.hpp"
#include "monitor/statistics.hpp"

namespace lockstep {
namespace {

std::span<float> values_of(std::vector<float>& flat, const TensorSpec& tensor) {
  return std::span(flat).subspan(tensor.offset, tensor.size());
}

// NaN for weights that were all zero.
double ratio_of_norms(double squared_change, double squared_weights) {
  return squared_weights > 0 ? std::sqrt(squared_change / squared_weights) : NAN;
}

}  // namespace

ParameterStats::ParameterStats(Device& device, const Model& model,
                               std::vector<Thresholds> thresholds)
    : device_(device), model_(model), thresholds_(std::move(thresholds)) {}

void ParameterStats::snapshot_weights() {
  device_.store(state_);
  before_.swap(state_.parameters);
}

double ParameterStats::summarise(StepReport& report) {
  device_.store(state_);
  device_.store_gradient(gradient_);
  double all_changes = 0;
  double all_weights = 0;
  for (const TensorSpec& parameter : model_.spec().parameters) {
    const std::span<const float> values = values_of(state_.parameters, parameter);
    const std::span<float> before = values_of(before_, parameter);
    const double change = squared_distance(values, before);
    const double weights = sum_of_squares(before);
    all_changes += change;
    all_weights += weights;
    const double gradient = std::sqrt(sum_of_squares(values_of(gradient_, parameter)));
    report.parameters.push_back(
        {.name = parameter.name,
         .gradient_norm = report.skipped ? NAN : gradient * report.gradient_unit,
         .update_ratio = ratio_of_norms(change, weights),
         .least = NAN,
         .median = NAN,
         .greatest = NAN});
    if (!std::isnan(change)) {
      describe(report.parameters.back(), values, before, {});
      add_views(parameter, report.parameters);
    }
  }
  return ratio_of_norms(all_changes, all_weights);
}

void ParameterStats::describe(ParameterSummary& summary, std::span<const float> values,
                              std::span<float> scratch, std::vector<double> thresholds) const {
  std::tie(summary.least, summary.greatest) = min_and_max(values);
  summary.median = median_of(values, scratch);
  for (const Thresholds& chosen : thresholds_) {
    if (glob_matches(chosen.pattern, summary.name)) {
      thresholds.insert(thresholds.end(), chosen.values.begin(), chosen.values.end());
    }
  }
  for (const double threshold : std::set(thresholds.begin(), thresholds.end())) {
    const auto is_above = [threshold](double value) { return value > threshold; };
    summary.above.push_back({threshold, std::ranges::count_if(values, is_above)});
  }
}

void ParameterStats::add_views(const TensorSpec& parameter,
                               std::vector<ParameterSummary>& summaries) {
  for (const ParameterView& view : model_.traits().views) {
    if (view.parameter == parameter.name) {
      std::vector<float> shown(parameter.size());
      std::ranges::transform(values_of(state_.parameters, parameter), shown.begin(),
                             view.transform);
      summaries.push_back({.name = view.name, .is_view = true});
      describe(summaries.back(), shown, values_of(before_, parameter), view.thresholds);
    }
  }
}

std::string ParameterStats::largest_gradient() {
  device_.store_gradient(gradient_);
  const auto squares = [&](const TensorSpec& parameter) {
    return sum_of_squares(values_of(gradient_, parameter));
  };
  std::vector<double> all(model_.spec().parameters.size());
  std::ranges::transform(model_.spec().parameters, all.begin(), squares);
  return model_.spec().parameters[std::ranges::max_element(all) - all.begin()].name;
}

}  // namespace lockstep
