#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

namespace lockstep {

// It keeps keys in the order of insertion. The full <nlohmann/json.hpp> is slow to parse, so only
// source files include it.
using Json = nlohmann::ordered_json;

// One line, with its newline. NaN and infinity become null, and invalid UTF-8 becomes U+FFFD.
std::string json_line(const Json& value);
// That line, on standard output.
void print_json(const Json& value);

}  // namespace lockstep
