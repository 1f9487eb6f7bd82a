#include "lockstep/report/metrics_log.hpp"

#include <cerrno>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <utility>

#include "lockstep/core/error.hpp"
#include "lockstep/formats/atomic_file.hpp"

namespace lockstep {
namespace {

// The lines that stay go into a new file. A suspended run whose folder was taken over still has the
// old one open, so what it writes on waking is lost. So is a line that a kill or a crash has torn.
std::string cut_back(const std::string& path, const LogPlan& plan) {
  constexpr size_t piece_bytes = 1 << 20;
  AtomicFile new_log(path);
  std::ifstream old_log(path);
  std::string kept;
  for (std::string line; std::getline(old_log, line);) {
    const double step = json_number(line, "step").value_or(INFINITY);
    if (std::abs(step) < 0x1p62 &&
        plan.keeps(std::llround(step), line.starts_with(R"({"kind":"val")"))) {
      kept += line + "\n";
    }
    if (kept.size() >= piece_bytes) {
      new_log.write(std::exchange(kept, {}));
    }
  }
  if (const int error = errno; !old_log.eof() && std::filesystem::exists(path)) {
    fail("cannot read {}: {}", path, std::strerror(error));
  }
  new_log.write(kept);
  new_log.commit();
  return path;
}

// Many of a model's figures are counts, which read better without a point.
Json figure_json(double value) {
  const bool is_whole = std::abs(value) < 0x1p53 && value == std::trunc(value);
  return is_whole ? Json(static_cast<int64_t>(value)) : Json(value);
}

void add_figures(Json::Members& members, const std::vector<Metric>& metrics, bool with_lists) {
  for (const Metric& metric : metrics) {
    if (metric.values.size() != 1 && !with_lists) {
      continue;
    }
    std::vector<Json> values;
    values.reserve(metric.values.size());
    for (const double value : metric.values) {
      values.push_back(figure_json(value));
    }
    members.emplace_back(metric.name, values.size() == 1 ? values[0] : Json(values));
  }
}

Json::Members train_json(const StepReport& report, bool with_lists) {
  Json::Members members = {
      {"kind", "train"},
      {"step", report.step},
      {"epoch", report.epoch},
      {"loss", report.loss},
      {"lr", report.lr},
      {"gnorm", report.gradient_norm},
      {"samples_per_s", static_cast<double>(report.samples) / report.seconds.total()}};
  if (report.loss_scale > 0) {
    members.emplace_back("loss_scale", report.loss_scale);
    members.emplace_back("skipped", report.skipped);
  }
  add_figures(members, report.metrics, with_lists);
  return members;
}

Json::Members parameter_json(int64_t step, const ParameterSummary& parameter) {
  Json::Members members = {{"kind", "parameter"}, {"step", step}, {"name", parameter.name}};
  if (!parameter.is_view) {
    members.emplace_back("gnorm", parameter.gradient_norm);
    members.emplace_back("update_ratio", parameter.update_ratio);
  }
  members.emplace_back("min", parameter.least);
  members.emplace_back("median", parameter.median);
  members.emplace_back("max", parameter.greatest);
  Json::Members above;
  for (const auto& [threshold, count] : parameter.above) {
    above.emplace_back(fmt::format("{}", threshold), count);
  }
  if (!above.empty()) {
    members.emplace_back("above", Json::object(above));
  }
  return members;
}

Json::Members alert_json(int64_t step, const Alert& alert) {
  if (alert.is_settled()) {
    return {{"kind", "settled"}, {"step", step}, {"text", alert.text}};
  }
  return {{"kind", "alert"},
          {"step", step},
          {"signal", alert.signal},
          {"layer", alert.layer.empty() ? std::nullopt : std::optional(alert.layer)},
          {"text", alert.text}};
}

std::string json_line(const Json::Members& members) {
  return Json::object(members).text() + "\n";
}

std::string monitor_lines(const StepReport& report) {
  std::string lines;
  for (const Activation& activation : report.activations) {
    lines += json_line({{"kind", "activation"},
                        {"step", report.step},
                        {"layer", activation.layer},
                        {"mean", activation.mean},
                        {"spread", activation.spread}});
  }
  for (const ParameterSummary& parameter : report.parameters) {
    lines += json_line(parameter_json(report.step, parameter));
  }
  if (report.alert) {
    lines += json_line(alert_json(report.step, *report.alert));
  }
  return lines;
}

}  // namespace

Json::Members evaluation_json(const Evaluation& evaluation) {
  Json::Members members = {{"kind", "val"},
                           {"step", evaluation.step},
                           {"loss", evaluation.loss},
                           {"accuracy", evaluation.accuracy},
                           {"samples", evaluation.samples}};
  add_figures(members, evaluation.metrics, true);
  return members;
}

MetricsLog::MetricsLog(const std::string& path, const LogPlan& plan)
    : plan_(plan), file_(cut_back(path, plan)) {}

void MetricsLog::stepped(const StepReport& report) {
  std::string lines;
  if (plan_.takes(report.step)) {
    lines = json_line(train_json(report, plan_.takes_lists(report.step)));
  }
  file_.append(plan_.logs_monitor ? lines + monitor_lines(report) : lines);
}

void MetricsLog::validated(const Evaluation& evaluation) {
  file_.append(json_line(evaluation_json(evaluation)));
}

}  // namespace lockstep
