#pragma once

#include "lockstep/checkpoint/run_folder.hpp"
#include "lockstep/report/console.hpp"

namespace lockstep {

// Opens a RUN operand, and warns of each damaged checkpoint that it skips.
inline Checkpoint open_run_and_warn(const std::string& path,
                                    std::vector<std::string>* damaged = nullptr) {
  std::vector<std::string> faults;
  Checkpoint checkpoint = open_run(path, faults);
  for (const std::string& fault : faults) {
    print_warning(fault + "; using an older checkpoint");
  }
  if (damaged != nullptr) {
    *damaged = faults;
  }
  return checkpoint;
}

}  // namespace lockstep
