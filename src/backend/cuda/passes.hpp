#pragma once

#include "lockstep/compiler/schedule.hpp"

namespace lockstep::cuda {

// The GPU's graph passes, for lower().
extern const std::vector<Pass> passes;

}  // namespace lockstep::cuda
