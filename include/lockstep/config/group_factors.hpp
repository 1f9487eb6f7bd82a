#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/config/settings.hpp"

namespace lockstep {

// Multiplies the gradient or the learning rate of the parameters whose names match `pattern`, after
// `from` updates.
struct GroupFactor {
  std::string pattern;
  double factor = 1;
  int64_t from = 0;
};

// "GLOB:FACTOR@STEP,...", where "@STEP" may be left out.
Setting group_factors_setting(const std::string& name, std::vector<GroupFactor>& field,
                              std::string help);

// The factors that match a parameter, sorted by step. Each replaces the one before it.
std::vector<GroupFactor> factors_of(const std::string& parameter, std::vector<GroupFactor> factors);

// The factor for the update that follows `step` finished ones. `own` is from factors_of().
double factor_at(const std::vector<GroupFactor>& own, int64_t step);

}  // namespace lockstep
