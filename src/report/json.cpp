#include "lockstep/report/json.hpp"

#include <cstdio>
#include <nlohmann/json.hpp>

namespace lockstep {

std::string json_line(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

void print_json(const Json& value) {
  std::fputs(json_line(value).c_str(), stdout);
}

}  // namespace lockstep
