#pragma once

#include "import/aten/call.hpp"

namespace lockstep::aten {

// Part of reduction_lowerings().
Lowerings sort_lowerings();

}  // namespace lockstep::aten
