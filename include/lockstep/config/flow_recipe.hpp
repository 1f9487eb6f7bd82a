#pragma once

#include <cstdint>
#include <vector>

#include "lockstep/config/settings.hpp"

namespace lockstep {

// The options of bruno. All start unset.
struct FlowRecipe {
  int64_t sequence_length = 0;
  int64_t dense_couplings = -1;
  int64_t conv_filters = -1;  // 0 for the dense model
  int64_t conv_blocks = -1;
};

std::vector<Setting> flow_settings(FlowRecipe& recipe);

}  // namespace lockstep
