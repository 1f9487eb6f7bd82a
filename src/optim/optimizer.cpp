#include "lockstep/optim/optimizer.hpp"

#include <algorithm>

#include "lockstep/core/elementary.hpp"

// An OptimizerKind without a case in update_rule() must not compile.
#pragma GCC diagnostic error "-Wswitch"

namespace lockstep {

Average average_with_decay(double beta) {
  return {static_cast<float>(beta), static_cast<float>(1 - beta)};
}

UpdateRule update_rule(const OptimizerRecipe& recipe, double lr, int64_t updates) {
  const auto rounded_lr = static_cast<float>(lr);
  const auto momentum = static_cast<float>(std::max(recipe.momentum, 0.0));
  const auto epsilon = static_cast<float>(recipe.epsilon);
  const Average of_gradient = average_with_decay(recipe.beta1);
  const Average of_square = average_with_decay(recipe.beta2);
  // The weight that an average which began at 0 has gained so far.
  const auto filled = [&](double beta) {
    return 1 - elementary::pow(beta, static_cast<double>(updates + 1));
  };
  switch (recipe.kind) {
    case OptimizerKind::sgd:
      break;
    case OptimizerKind::adam:
    case OptimizerKind::adamw:
    case OptimizerKind::muon:
      return Adam{rounded_lr,
                  static_cast<float>(lr / filled(recipe.beta1)),
                  static_cast<float>(1 / std::sqrt(filled(recipe.beta2))),
                  of_gradient,
                  of_square,
                  epsilon,
                  recipe.kind != OptimizerKind::adam};
    case OptimizerKind::rmsprop:
      return RmsProp{rounded_lr, momentum, of_square, epsilon};
    case OptimizerKind::rmsprop_tf:
      return RmsPropTf{rounded_lr, momentum, of_square, epsilon};
    case OptimizerKind::lars:
      return Lars{rounded_lr, momentum, static_cast<float>(recipe.trust_coefficient)};
    case OptimizerKind::lamb:
      return Lamb{rounded_lr,
                  static_cast<float>(1 / filled(recipe.beta1)),
                  static_cast<float>(1 / std::sqrt(filled(recipe.beta2))),
                  of_gradient,
                  of_square,
                  epsilon};
  }
  if (recipe.momentum <= 0) {
    return PlainSgd{rounded_lr};
  }
  return MomentumSgd{rounded_lr, momentum, recipe.nesterov};
}

std::vector<SlotSpec> optimizer_slots(const OptimizerRecipe& recipe) {
  const auto slots_of = []<class Rule>(const Rule& /*rule*/) {
    static_assert(Rule::slots <= 2, "the back ends pass a rule two slots");
    const auto specs = Rule::slot_specs();
    static_assert(std::tuple_size_v<decltype(specs)> == Rule::slots, "name each slot");
    return std::vector<SlotSpec>(specs.begin(), specs.end());
  };
  return std::visit(slots_of, update_rule(recipe, 0, 0));
}

}  // namespace lockstep
