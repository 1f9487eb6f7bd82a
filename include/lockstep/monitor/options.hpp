#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/config/settings.hpp"
#include "lockstep/nn/model.hpp"

namespace lockstep {

// The monitor counts the values above each threshold, in the parameters that match.
struct Thresholds {
  std::string pattern;
  std::vector<double> values;
};

struct MonitorOptions {
  int64_t every = 100;  // steps; 0 turns the alerts off too
  bool whole_maps = false;
  std::vector<Thresholds> thresholds;
};

SettingGroup monitor_settings(MonitorOptions& options);

// Refuses a pattern that matches neither a trained parameter nor a view of one.
void check_thresholds(const MonitorOptions& options, const Model& model);

}  // namespace lockstep
