#include "lockstep/config/vision_recipe.hpp"

namespace lockstep {
namespace {

constexpr double max_codes = 1 << 16;
constexpr Bounds code_loss_weight = {0, 1e9};

}  // namespace

std::vector<Setting> vision_settings(VisionRecipe& recipe) {
  return {
      number_setting("width-multiplier", recipe.width_multiplier, {0, 16, true},
                     "mobilenet_v1, ResNets: scales every layer's channels, to at least 8 "
                     "(default: 1)"),
      number_setting("bn-decay", recipe.norm_decay, below_one,
                     "mobilenet_v1, ResNets: the share of batch norm's running statistics that a "
                     "step keeps (default: 0.9)"),
      number_setting("bn-epsilon", recipe.norm_epsilon, {1e-30, 1},
                     "mobilenet_v1, ResNets: added to batch norm's variance (default: 1e-5)"),
      integer_setting("vq-codes", recipe.codes, {2, max_codes},
                      "ResNets: adds vector quantisation (VQ) with so many codes after the stem"),
      integer_setting("vq-splits", recipe.splits, {1, 1024},
                      "VQ: pieces into which a position's channels are cut (default: 1)"),
      word_setting("vq-norm", recipe.distance, {"1", "2", "inf"},
                   "VQ: of all distances, which are not squared (default: 2)"),
      number_setting("vq-alpha", recipe.alpha, code_loss_weight,
                     "VQ: weight of the mean distance to the nearest code (default: 0.1)"),
      number_setting("vq-beta", recipe.beta, code_loss_weight,
                     "VQ: weight of the mean summed distance to all codes (default: 1e-4)"),
      number_setting("vq-gamma", recipe.gamma, code_loss_weight,
                     "VQ: weight of the Coulomb loss, which parts the codes (default: 1e-6)"),
      integer_setting("vq-replace", recipe.replaced_codes, {0, max_codes},
                      "VQ: least-used codes that move to the farthest inputs (default: 0)"),
      integer_setting("vq-replace-every", recipe.replace_every, {1, 1e12},
                      "VQ: updates from one such replacement to the next (default: 1)"),
  };
}

}  // namespace lockstep
