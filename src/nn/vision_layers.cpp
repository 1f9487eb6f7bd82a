#include "lockstep/nn/vision_layers.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep {

void resolve_vision(ModelRecipe& recipe) {
  VisionRecipe& vision = recipe.vision;
  vision.width_multiplier = vision.width_multiplier > 0 ? vision.width_multiplier : 1;
  vision.norm_decay = vision.norm_decay >= 0 ? vision.norm_decay : 0.9;
  vision.norm_epsilon = vision.norm_epsilon > 0 ? vision.norm_epsilon : 1e-5;
}

int64_t scaled_channels(const Net& net, int64_t channels) {
  const double scaled = static_cast<double>(channels) * net.recipe.vision.width_multiplier;
  return std::max<int64_t>(static_cast<int64_t>(scaled), 8);
}

ValueId add_normed_conv(Net& net, ValueId x, const NormedConv& layers) {
  // Kaiming normal initialisation by fan-out, as in torchvision and timm.
  const int64_t fan_out = layers.filters / layers.groups * layers.size * layers.size;
  const LayerOptions options = {
      .bias = false,
      .groups = layers.groups,
      .weight_init = normal_init(std::sqrt(2 / static_cast<double>(fan_out)))};
  const WindowDim window = {
      .size = layers.size, .stride = layers.stride, .padding = layers.size / 2};
  x = net.conv(layers.conv, x, layers.filters, window, options);
  const VisionRecipe& vision = net.recipe.vision;
  return net.batch_norm(layers.norm, x,
                        {static_cast<float>(vision.norm_epsilon), 1 - vision.norm_decay});
}

ValueId add_pooled_head(Net& net, const std::string& name, ValueId x) {
  net.layer = "avgpool";
  x = net.flatten(net.mean(x, 2, 4));
  return net.head(name, net.dropout("dropout", x, net.recipe.dropout));
}

}  // namespace lockstep
