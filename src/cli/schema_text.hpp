#pragma once

#include <string>

#include "lockstep/core/schema.hpp"

namespace lockstep {

// One line, in which long lists of columns and classes are cut short.
std::string field_text(const Field& field);

}  // namespace lockstep
