#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/config/settings.hpp"

namespace lockstep {

// Multiplies the gradient or the rate of the parameters that match, once `from` updates are done.
struct GroupFactor {
  std::string pattern;
  double factor = 1;
  int64_t from = 0;
};

// "GLOB:FACTOR@STEP,...", where "@STEP" may be left out.
Setting group_factors_setting(const std::string& name, std::vector<GroupFactor>& field,
                              std::string help);

// Those that match a parameter, by their step. Each replaces the one before it.
std::vector<GroupFactor> factors_of(const std::string& parameter, std::vector<GroupFactor> factors);

// For the update that follows `step` finished ones, from a parameter's own factors.
double factor_at(const std::vector<GroupFactor>& own, int64_t step);

}  // namespace lockstep
