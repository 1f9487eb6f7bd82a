#pragma once

#include <cstdint>
#include <functional>

#include "lockstep/graph/ops.hpp"

namespace lockstep::cpu {

// Counting in whole groups spares each function's loop the code for a remainder.
constexpr int64_t map_group = 16;

// y[i] = function(a[i], b[i]) over `groups` groups. Inputs past the function's arity are not read.
using MapLoop = std::function<void(const float* a, const float* b, float* y, uint32_t groups)>;

MapLoop map_loop(const Elementwise& op);

}  // namespace lockstep::cpu
