#include "lockstep/report/tally.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep {

void Tally::Mean::add(double term, double weight) {
  if (std::isfinite(term)) {
    sum += term * weight;
    weights += weight;
  }
}

double Tally::Mean::value() const {
  return weights > 0 ? sum / weights : NAN;
}

void Tally::add(const StepReport& report) {
  ++steps_;
  skipped_ += report.skipped ? 1 : 0;
  samples_ += report.samples;
  seconds_ += report.seconds;
  loss_.add(report.loss, 1);
  is_translation_ = std::ranges::count(report.metrics, "wpb", &Metric::name) > 0;
  for (const auto& [name, values] : report.metrics) {
    if (values.size() != 1) {
      continue;
    }
    auto mean = std::ranges::find(metrics_, name, &Mean::name);
    if (mean == metrics_.end()) {
      mean = metrics_.insert(mean, {name});
    }
    const bool is_per_token = is_translation_ && name != "wpb" && name != "bsz";
    mean->add(values[0], is_per_token ? static_cast<double>(report.targets) : 1);
  }
}

std::vector<std::string> Tally::metric_names() const {
  std::vector<std::string> names(metrics_.size());
  std::ranges::transform(metrics_, names.begin(), &Mean::name);
  return names;
}

double Tally::metric(const std::string& name) const {
  const auto mean = std::ranges::find(metrics_, name, &Mean::name);
  return mean == metrics_.end() ? NAN : mean->value();
}

}  // namespace lockstep
