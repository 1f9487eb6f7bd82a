#pragma once

#include "backend/cpu/kernel.hpp"

namespace lockstep::cpu {

// Half precision on a CPU: the kernel computes in fp32, and its outputs are then rounded as
// Value::rounded_to says, so that they overflow and underflow as they would on a GPU.
Kernel with_rounding(Kernel kernel, const Instruction& instruction);

}  // namespace lockstep::cpu
