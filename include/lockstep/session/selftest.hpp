#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/session/hardware.hpp"

namespace lockstep {

// Checks a user's own machine, with the device and the ranks that a job would have.
class SelfTest {
 public:
  struct Check {
    std::string name;
    std::string claim;                // what holds if there are no faults
    std::vector<std::string> faults;  // of all ranks
  };

  // Collective, as is run().
  SelfTest(World& world, const HardwareOptions& options);

  const Hardware& hardware() const { return hardware_; }
  // Calls `report` on every rank as each check ends.
  void run(const std::function<void(const Check&)>& report);

 private:
  std::vector<std::string> check_promise();

  World& world_;
  std::unique_ptr<World> alone_;
  Hardware hardware_;        // of all ranks together
  Hardware alone_hardware_;  // of this rank alone
};

}  // namespace lockstep
