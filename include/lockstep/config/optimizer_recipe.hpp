#pragma once

#include <string>
#include <vector>

namespace lockstep {

enum class OptimizerKind { sgd, adam, adamw, rmsprop, rmsprop_tf };

struct OptimizerRecipe {
  OptimizerKind kind = OptimizerKind::sgd;
  double momentum = 0;
  bool nesterov = false;
  double beta1 = 0.9;
  double beta2 = -1;  // these two have a default for each optimizer
  double epsilon = -1;
  double weight_decay = 0;
  std::vector<std::string> no_decay;
  double clip_norm = 0;

  bool is_adam() const { return kind == OptimizerKind::adam || kind == OptimizerKind::adamw; }
};

}  // namespace lockstep
