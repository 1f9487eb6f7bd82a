#pragma once

#include "import/aten/call.hpp"

namespace lockstep::aten {

// Parts of index_lowerings().
Lowerings sampling_lowerings();
Lowerings grid_sampling_lowerings();

}  // namespace lockstep::aten
