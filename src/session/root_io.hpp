#pragma once

#include <functional>
#include <string>

#include "lockstep/comm/world.hpp"

// Work with files that one rank does for all. Both functions are collective, and throw on every
// rank.

namespace lockstep {

// Runs `action` on rank 0, the only rank that touches the run folder, which therefore need not be
// on a shared file system. A large file or a dead node's lock may take longer than the hang
// timeout, so rank 0 goes on answering the other ranks meanwhile.
void run_root_io(World& world, const std::function<void()>& action);

// Has rank 0 `open` the data, and then the others with its SharedWork. That is only for ranks whose
// `recipe` is rank 0's.
void open_after_root(World& world, const std::string& recipe, const std::function<void()>& open);

}  // namespace lockstep
