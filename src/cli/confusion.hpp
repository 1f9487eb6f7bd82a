#pragma once

#include <string>
#include <vector>

#include "lockstep/core/schema.hpp"

namespace lockstep {

// The whole matrix for a few classes, and else the most frequent confusions. Empty for none.
std::string confusion_text(const std::vector<std::vector<int64_t>>& counts, const Schema& schema);

}  // namespace lockstep
