#pragma once

#include "lockstep/compiler/schedule.hpp"

namespace lockstep::cpu {

// The CPU's graph passes, for lower().
extern const std::vector<Pass> passes;

}  // namespace lockstep::cpu
