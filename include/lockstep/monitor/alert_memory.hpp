#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace lockstep {

// The minimum and maximum of a signal in each of its last few windows of values.
struct RecentRange {
  int64_t seen = 0;          // the number of values so far
  double first = 0;          // the first value
  std::vector<double> lows;  // the last window is still open
  std::vector<double> highs;
};

// The state of Alerts. Checkpoints hold it, so a restart changes no line of the log. The member
// names in this file are keys in the checkpoint.
struct AlertMemory {
  RecentRange loss;
  RecentRange gradient_norm;
  std::map<std::string, RecentRange> spreads;  // by layer
  int64_t raised_step = 0;                     // of the alert that has not settled; 0 for none
  int64_t outside_step = 0;                    // the last step at which a signal was out of range
  bool has_named_layer = false;
};

}  // namespace lockstep
