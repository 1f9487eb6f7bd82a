#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/config/settings.hpp"

namespace lockstep {

// What a run's validations measure and decide. A checkpoint stores it under these member names
// (record_text.cpp), so that a restart stops at the same step.
struct ValidationRules {
  std::vector<std::string> metrics;  // beside the model's own
  std::string best_by = "loss";
  bool best_is_highest = false;
  int64_t patience = 0;     // validations; 0 never stops early
  int64_t every = 0;        // steps
  bool is_by_epoch = true;  // so `every` follows the batch and the data

  bool beats(double value, double best) const {
    return best_is_highest ? value > best : value < best;
  }
};

// What a command states of them.
struct ValidationOptions {
  std::optional<std::vector<std::string>> metrics;
  std::string best_by;  // NAME, NAME:min or NAME:max
  int64_t patience = -1;
};

Setting metrics_setting(std::optional<std::vector<std::string>>& metrics);
std::vector<Setting> validation_settings(ValidationOptions& options);

// Whether --metrics can name it.
bool is_built_in_metric(const std::string& name);
// 5 for "top5", and 0 for a metric of another kind.
int64_t top_count(const std::string& metric);

// The stated options on top of the rules so far. `own_metrics` names those of the model.
ValidationRules updated_rules(ValidationRules rules, const ValidationOptions& stated,
                              const std::vector<std::string>& own_metrics);

}  // namespace lockstep
