#pragma once

#include <string>
#include <vector>

namespace lockstep {

using TextRows = std::vector<std::vector<std::string>>;

// Aligned columns for a terminal: the first to the left, and the others to the right. A cell's
// control characters become '?'.
std::string text_table(TextRows rows);

}  // namespace lockstep
