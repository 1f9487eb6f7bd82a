#pragma once

#include <string>
#include <vector>

#include "lockstep/checkpoint/checkpoint.hpp"

namespace lockstep {

// Refuses an output that is not named, whose folder is missing, or that would overwrite an input or
// a checkpoint. `run` is the run that the command reads, if any.
void check_output(const std::string& out, const std::vector<std::string>& inputs,
                  const RunRecord* run = nullptr);

}  // namespace lockstep
