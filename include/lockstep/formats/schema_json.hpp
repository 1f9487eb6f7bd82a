#pragma once

#include <string>

#include "lockstep/core/schema.hpp"

// A schema as checkpoints, packed files and exports store it. docs/checkpoints.md lists the keys.

namespace lockstep {

std::string schema_json(const Schema& schema);

// `origin` names the file in messages.
Schema parse_schema(const std::string& json, const std::string& origin);

}  // namespace lockstep
