#pragma once

#include <string>
#include <vector>

namespace lockstep {

enum class OptimizerKind { sgd, adam, adamw, rmsprop, rmsprop_tf, lars, lamb, muon };

struct OptimizerRecipe {
  OptimizerKind kind = OptimizerKind::sgd;
  double momentum = -1;  // this, beta2 and epsilon have a default for each optimizer
  bool nesterov = false;
  double beta1 = 0.9;
  double beta2 = -1;
  double epsilon = -1;
  double weight_decay = 0;
  std::vector<std::string> no_decay;
  double clip_norm = 0;
  double trust_coefficient = 0;
  std::vector<std::string> muon_parameters;  // empty for the hidden matrices
  double ema_decay = -1;

  bool is_adam() const { return kind == OptimizerKind::adam || kind == OptimizerKind::adamw; }
  bool has_betas() const {
    return is_adam() || kind == OptimizerKind::lamb || kind == OptimizerKind::muon;
  }
  bool averages_weights() const { return ema_decay > 0; }
};

}  // namespace lockstep
