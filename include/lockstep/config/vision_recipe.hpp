#pragma once

#include <cstdint>
#include <vector>

#include "lockstep/config/settings.hpp"

namespace lockstep {

// The options of the ResNets and MobileNet. All start unset.
struct VisionRecipe {
  double width_multiplier = 0;
  double norm_decay = -1;  // 1 - PyTorch's momentum
  double norm_epsilon = 0;

  // The vector quantisation layer, which exists if `codes` is above 0.
  int64_t codes = 0;
  int64_t splits = 0;
  std::string distance;  // "1", "2" or "inf"
  double alpha = -1;
  double beta = -1;
  double gamma = -1;
  int64_t replaced_codes = -1;
  int64_t replace_every = 0;
};

std::vector<Setting> vision_settings(VisionRecipe& recipe);

}  // namespace lockstep
