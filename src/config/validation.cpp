#include "lockstep/config/validation.hpp"

#include <algorithm>
#include <charconv>

#include "lockstep/core/error.hpp"

namespace lockstep {
namespace {

bool lists(const std::vector<std::string>& names, const std::string& name) {
  return std::ranges::count(names, name) > 0;
}

bool is_better_when_higher(const std::string& metric) {
  if (metric == "mae" || metric == "ppl" || metric.find("loss") != std::string::npos) {
    return false;
  }
  if (metric != "accuracy" && !is_built_in_metric(metric)) {
    refuse("say which way {0} is better: --best-by {0}:min or --best-by {0}:max", metric);
  }
  return true;
}

}  // namespace

int64_t top_count(const std::string& metric) {
  int64_t count = 0;
  if (metric.starts_with("top")) {
    std::from_chars(metric.data() + 3, metric.data() + metric.size(), count);
  }
  return count > 0 && metric == fmt::format("top{}", count) ? count : 0;
}

bool is_built_in_metric(const std::string& name) {
  return top_count(name) > 0 || lists({"f1", "auc", "iou", "mae", "r2"}, name);
}

Setting metrics_setting(std::optional<std::vector<std::string>>& metrics) {
  const auto parse = [&metrics](const std::string& text) {
    metrics.emplace();
    for (const std::string& name : split(lower_case(text), ',')) {
      if (is_built_in_metric(name) && !lists(*metrics, name)) {
        metrics->push_back(name);
      } else if (!is_built_in_metric(name) && !lists({"none", "loss", "accuracy"}, name)) {
        refuse("--metrics has '{:.80}', but takes top5 (or any topN), f1, auc, iou, mae and r2",
               name);
      }
    }
  };
  return {"metrics", "NAME,...",
          "to measure beside loss and accuracy: top5, f1, auc, iou, mae, r2 or none (default: the "
          "run's so far)",
          parse, [&metrics] { return metrics ? join(*metrics, ",") : ""; }};
}

std::vector<Setting> validation_settings(ValidationOptions& options) {
  return {
      metrics_setting(options.metrics),
      text_setting("best-by", "METRIC", options.best_by,
                   "what makes a validation the best (default: as before, or loss); add :min or "
                   ":max to a model's own"),
      integer_setting("patience", options.patience, {0, 1e6},
                      "stop after so many validations without a new best; 0 never (default: as "
                      "before)")};
}

ValidationRules updated_rules(ValidationRules rules, const ValidationOptions& stated,
                              const std::vector<std::string>& own_metrics) {
  rules.metrics = stated.metrics.value_or(rules.metrics);
  rules.patience = stated.patience >= 0 ? stated.patience : rules.patience;
  if (const std::string& text = stated.best_by; !text.empty()) {
    const bool has_direction = text.ends_with(":min") || text.ends_with(":max");
    const std::string name = text.substr(0, text.size() - (has_direction ? 4 : 0));
    rules.best_by = lists(own_metrics, name) ? name : lower_case(name);
    if (!lists(own_metrics, rules.best_by) && !is_built_in_metric(rules.best_by)) {
      refuse("--best-by is '{:.80}', but this model has {}, and those of --metrics", name,
             join(own_metrics, ", "));
    }
    rules.best_is_highest =
        has_direction ? text.ends_with(":max") : is_better_when_higher(rules.best_by);
  }
  for (const std::string& name : rules.metrics) {
    if (lists(own_metrics, name)) {
      refuse("the model reports {} itself; leave it out of --metrics", name);
    }
  }
  if (!lists(own_metrics, rules.best_by) && !lists(rules.metrics, rules.best_by)) {
    rules.metrics.push_back(rules.best_by);
  }
  return rules;
}

}  // namespace lockstep
