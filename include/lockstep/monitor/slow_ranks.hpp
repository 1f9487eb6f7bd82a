#pragma once

#include <vector>

#include "lockstep/comm/world.hpp"
#include "lockstep/report/events.hpp"

namespace lockstep {

// Warns of a straggler: a rank that keeps the others waiting.
class StragglerDetector {
 public:
  StragglerDetector(World& world, Observer& observer);

  // Call after every step, with the number of grains that this rank ran. Collective.
  void add(const TimeSplit& seconds, int64_t grains);

 private:
  void compare_ranks();

  World& world_;
  Observer& observer_;
  int64_t steps_ = 0;
  double busy_seconds_ = 0;
  int64_t grains_ = 0;
  std::vector<int> slow_windows_;  // by rank: the consecutive windows in which it was slow
  std::vector<std::string> hosts_;
};

}  // namespace lockstep
