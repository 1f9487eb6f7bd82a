#pragma once

#include "lockstep/graph/graph.hpp"

namespace lockstep {

// Sets the offset of each value that owns storage in the arena, and returns the arena's size.
int64_t plan_memory(Graph& graph);

}  // namespace lockstep
