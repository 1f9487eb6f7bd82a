#include "lockstep/config/flow_recipe.hpp"

namespace lockstep {

std::vector<Setting> flow_settings(FlowRecipe& recipe) {
  return {
      integer_setting("sequence-length", recipe.sequence_length, {1, 1024},
                      "bruno: images of one class in a sample (default: 20)"),
      integer_setting("dense-couplings", recipe.dense_couplings, {0, 256},
                      "bruno: dense coupling layers (default: 6)"),
      integer_setting(
          "conv-filters", recipe.conv_filters, {0, 4096},
          "bruno: above 0, ten convolutional couplings of this width come first (published: 64)"),
      integer_setting("conv-blocks", recipe.conv_blocks, {0, 256},
                      "bruno: residual blocks in each of those (default: 8)"),
  };
}

}  // namespace lockstep
