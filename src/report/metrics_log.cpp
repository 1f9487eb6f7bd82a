#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <utility>

#include "lockstep/core/error.hpp"
#include "lockstep/formats/atomic_file.hpp"
#include "lockstep/formats/unused_path.hpp"
#include "lockstep/report/json.hpp"
#include "lockstep/report/logs.hpp"

namespace lockstep {
namespace {

// Whether this log wrote the line, whole or torn by a kill or a crash.
bool is_own_line(const std::string& line, const Json& parsed) {
  constexpr std::string_view start = R"({"kind":")";
  if (parsed.is_discarded()) {
    return line.starts_with(start) || start.starts_with(line) || line.starts_with('\0');
  }
  constexpr std::array kinds = {"train", "val", "activation", "parameter", "alert", "settled"};
  return std::ranges::any_of(kinds, [&](const char* kind) {
    return line.starts_with(fmt::format(R"({}{}","step":)", start, kind));
  });
}

// Copies the lines to keep into a new file, without any that a kill or a crash has torn. A
// suspended run whose folder was taken over still has the old file open, so it cannot write here.
std::string rewind_log(const std::string& path, const LogPlan& plan) {
  constexpr size_t chunk_bytes = 1 << 20;
  AtomicFile new_log(path);
  std::ifstream old_log(path);
  std::string kept;
  bool drops_foreign_lines = false;
  for (std::string line; std::getline(old_log, line);) {
    const Json parsed = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    const bool has_step = parsed.contains("step") && parsed["step"].is_number();
    const double step = has_step ? parsed["step"].get<double>() : INFINITY;
    if (std::abs(step) < 0x1p62 &&
        plan.keeps(std::llround(step), line.starts_with(R"({"kind":"val")"))) {
      kept += line + "\n";
    } else if (!is_own_line(line, parsed)) {
      drops_foreign_lines = true;
    }
    if (kept.size() >= chunk_bytes) {
      new_log.write(kept);
      kept.clear();
    }
  }
  if (const int error = errno; !old_log.eof() && std::filesystem::exists(path)) {
    fail("cannot read {}: {}", path, std::strerror(error));
  }
  if (drops_foreign_lines) {
    std::error_code error;
    if (!std::filesystem::copy_file(path, unused_path(path + ".original"), error)) {
      fail("cannot keep a copy of {}: {}", path, error.message());
    }
  }
  new_log.write(kept);
  new_log.commit();
  return path;
}

// Many of a model's metrics are counts, which read better without a decimal point.
Json metric_json(double value) {
  const bool is_integer = std::abs(value) < 0x1p53 && value == std::trunc(value);
  return is_integer ? Json(static_cast<int64_t>(value)) : Json(value);
}

void add_metrics(Json& json, const std::vector<Metric>& metrics, bool with_lists) {
  for (const Metric& metric : metrics) {
    if (metric.values.size() == 1) {
      json[metric.name] = metric_json(metric.values[0]);
    } else if (with_lists) {
      Json& list = json[metric.name] = Json::array();
      for (const double value : metric.values) {
        list.push_back(metric_json(value));
      }
    }
  }
}

Json train_json(const StepReport& report, bool with_lists) {
  Json json = {{"kind", "train"},
               {"step", report.step},
               {"epoch", report.epoch},
               {"loss", report.loss},
               {"lr", report.lr},
               {"gnorm", report.gradient_norm},
               {"samples_per_s", static_cast<double>(report.samples) / report.seconds.total()}};
  if (report.loss_scale > 0) {
    json["loss_scale"] = report.loss_scale;
    json["skipped"] = report.skipped;
  }
  add_metrics(json, report.metrics, with_lists);
  return json;
}

Json parameter_json(int64_t step, const ParameterSummary& parameter) {
  Json json = {{"kind", "parameter"}, {"step", step}, {"name", parameter.name}};
  if (!parameter.is_view) {
    json["gnorm"] = parameter.gradient_norm;
    json["update_ratio"] = parameter.update_ratio;
  }
  json["min"] = parameter.least;
  json["median"] = parameter.median;
  json["max"] = parameter.greatest;
  for (const auto& [threshold, count] : parameter.above) {
    json["above"][fmt::format("{}", threshold)] = count;
  }
  return json;
}

Json alert_json(int64_t step, const Alert& alert) {
  if (alert.is_settled()) {
    return {{"kind", "settled"}, {"step", step}, {"text", alert.text}};
  }
  return {{"kind", "alert"},
          {"step", step},
          {"signal", alert.signal},
          {"layer", alert.layer.empty() ? Json() : Json(alert.layer)},
          {"text", alert.text}};
}

class MetricsLog : public Observer {
 public:
  MetricsLog(const std::string& path, const LogPlan& plan)
      : plan_(plan), file_(rewind_log(path, plan)) {}

  void stepped(const StepReport& report) override {
    std::string lines;
    if (plan_.takes(report.step)) {
      lines = json_line(train_json(report, plan_.takes_lists(report.step)));
    }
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
    file_.append(lines);
  }

  void validated(const Evaluation& evaluation) override {
    file_.append(json_line(evaluation_json(evaluation)));
  }

 private:
  LogPlan plan_;
  LogFile file_;
};

}  // namespace

Json evaluation_json(const Evaluation& evaluation) {
  Json json = {{"kind", "val"},
               {"step", evaluation.step},
               {"loss", evaluation.loss},
               {"accuracy", evaluation.accuracy ? Json(*evaluation.accuracy) : Json()},
               {"samples", evaluation.samples}};
  add_metrics(json, evaluation.metrics, true);
  return json;
}

std::unique_ptr<Observer> open_metrics_log(const std::string& path, const LogPlan& plan) {
  return std::make_unique<MetricsLog>(path, plan);
}

}  // namespace lockstep
