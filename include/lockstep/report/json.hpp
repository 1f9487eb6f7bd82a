#pragma once

#include <cstdio>
#include <nlohmann/json.hpp>
#include <string>

#include "lockstep/report/events.hpp"

namespace lockstep {

using Json = nlohmann::ordered_json;  // keeps keys in the order of insertion

// One line, with its newline. NaN and infinity become null, and invalid UTF-8 becomes U+FFFD.
inline std::string json_line(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

inline void print_json(const Json& value) {
  std::fputs(json_line(value).c_str(), stdout);
}

// A `val` line of metrics.jsonl, which `eval --json` prints too.
Json evaluation_json(const Evaluation& evaluation);

}  // namespace lockstep
