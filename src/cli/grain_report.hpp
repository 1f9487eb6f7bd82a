#pragma once

#include <cstdio>

#include "lockstep/backend/checks/grain_check.hpp"
#include "lockstep/report/json.hpp"

// The result of `selftest RECIPE.ini`. It travels between ranks as JSON, and is printed from that.

namespace lockstep {

Json grain_report_json(const GrainReport& report);
void print_grain_report(std::FILE* stream, const Json& report);

}  // namespace lockstep
