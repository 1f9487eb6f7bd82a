#pragma once

#include <string>

#include "lockstep/checkpoint/checkpoint.hpp"

namespace lockstep {

// A record as two texts: this JSON object, and recipe_text().
std::string record_json(const RunRecord& record);
// `origin` names the file in messages.
RunRecord parse_record(const std::string& json, const std::string& recipe,
                       const std::string& origin);

}  // namespace lockstep
