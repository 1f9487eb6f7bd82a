#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/report/events.hpp"

namespace lockstep {

// The minimum and maximum of a signal in each of its last few windows of values.
struct RecentRange {
  int64_t seen = 0;          // the number of values so far
  double first = 0;          // the first value
  std::vector<double> lows;  // the last window is still open
  std::vector<double> highs;
};

// What check_alerts() keeps between steps. Checkpoints hold it, so a restart changes no line of the
// log. The member names of both structs are keys in the checkpoint.
struct AlertMemory {
  RecentRange loss;
  RecentRange gradient_norm;
  std::map<std::string, RecentRange> spreads;  // by layer
  int64_t raised_step = 0;                     // of the alert that has not settled; 0 for none
  int64_t outside_step = 0;                    // the last step at which a signal was out of range
  bool has_named_layer = false;
};

// Compares a step's signals with their recent ranges; docs/monitoring.md lists the rules.
// `update_ratio` is the whole model's, or NaN where it was not measured. `batch` is the full batch
// size. A loss in nats has a natural scale; a squared error has none.
std::optional<Alert> check_alerts(AlertMemory& memory, const StepReport& report,
                                  double update_ratio, int64_t batch, bool loss_is_in_nats);

}  // namespace lockstep
