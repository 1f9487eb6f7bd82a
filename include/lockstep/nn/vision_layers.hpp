#pragma once

#include <string>
#include <vector>

#include "lockstep/nn/net.hpp"

// What the ResNets and MobileNet share.

namespace lockstep {

inline const std::vector<std::string> vision_options = {"width-multiplier", "bn-decay",
                                                        "bn-epsilon"};
void resolve_vision(ModelRecipe& recipe);

// A layer's published number of channels, after --width-multiplier.
int64_t scaled_channels(const Net& net, int64_t channels);

struct NormedConv {
  std::string conv;  // the names of the two layers
  std::string norm;
  int64_t filters = 0;
  int64_t size = 1;
  int64_t stride = 1;
  int64_t groups = 1;
};

// A convolution without bias, padded by half its size, and then batch norm.
ValueId add_normed_conv(Net& net, ValueId x, const NormedConv& layers);

// Global average pooling, dropout, and the head.
ValueId add_pooled_head(Net& net, const std::string& name, ValueId x);

}  // namespace lockstep
