#pragma once

#include <string>

#include "lockstep/checkpoint/checkpoint.hpp"

namespace lockstep {

// Fills in what the checkpoint's format did not store. `run_json` is the text of its /run.
void migrate(Checkpoint& checkpoint, const std::string& run_json);

}  // namespace lockstep
