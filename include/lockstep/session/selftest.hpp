#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "lockstep/backend/checks/grain_check.hpp"
#include "lockstep/session/session.hpp"

namespace lockstep {

struct MachineCheck {
  std::string name;
  std::string claim;                          // what holds if there are no faults
  std::vector<std::string> faults;            // of all ranks
  std::map<std::string, std::string> hashes;  // of the golden runs on this rank, by name
};

struct SelftestOptions {
  std::vector<std::string> only;  // names of checks; empty for all
  // Called with each case or op before it runs, so that a log shows the one that hangs.
  std::function<void(const std::string&)> announce = [](const std::string&) {};
};

// Checks a user's own machine, with the hardware that a job would open for these `options`. Calls
// `report` on every rank as each check ends. Collective.
void selftest(World& world, const HardwareOptions& options, const SelftestOptions& selection,
              const std::function<void(const MachineCheck&)>& report);

// Runs the first grain of a session's training on its device and on the CPU, op by op. The session
// must have one rank, and its weights are lost.
GrainReport check_first_grain(Session& session, const SelftestOptions& selection);

}  // namespace lockstep
