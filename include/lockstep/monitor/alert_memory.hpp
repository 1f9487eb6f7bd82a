#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace lockstep {

// The least and the greatest of a signal's values in each of its last few stretches.
struct RecentRange {
  int64_t seen = 0;
  double first = 0;
  std::vector<double> lows;  // the last stretch is still open
  std::vector<double> highs;
};

// All that the alerts remember. A checkpoint holds it, so a restart changes no line of the log.
struct AlertMemory {
  RecentRange loss;
  RecentRange gradient_norm;
  std::map<std::string, RecentRange> spreads;  // by layer
  int64_t raised_step = 0;                     // of the alert that has not settled; 0 for none
  int64_t outside_step = 0;                    // the last at which a signal was out of its range
  bool has_named_layer = false;
};

}  // namespace lockstep
