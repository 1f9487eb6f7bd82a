#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lockstep/session/hardware.hpp"

namespace lockstep {

struct MachineCheck {
  std::string name;
  std::string claim;                // what holds if there are no faults
  std::vector<std::string> faults;  // of all ranks
};

// Checks a user's own machine, with the `hardware` that a job would open for these `options`. Calls
// `report` on every rank as each check ends. Collective.
void selftest(World& world, const Hardware& hardware, const HardwareOptions& options,
              const std::function<void(const MachineCheck&)>& report);

}  // namespace lockstep
