#include "lockstep/optim/optimizer.hpp"

#include "lockstep/core/elementary.hpp"

// An OptimizerKind without a case in update_rule() must not compile.
#pragma GCC diagnostic error "-Wswitch"

namespace lockstep {
namespace {

Average average_with_decay(double beta) {
  return {static_cast<float>(beta), static_cast<float>(1 - beta)};
}

}  // namespace

UpdateRule update_rule(const OptimizerRecipe& recipe, double lr, int64_t updates) {
  const auto rounded_lr = static_cast<float>(lr);
  const auto momentum = static_cast<float>(recipe.momentum);
  const auto epsilon = static_cast<float>(recipe.epsilon);
  const Average of_square = average_with_decay(recipe.beta2);
  switch (recipe.kind) {
    case OptimizerKind::sgd:
      break;
    case OptimizerKind::adam:
    case OptimizerKind::adamw: {
      const auto t = static_cast<double>(updates + 1);
      return Adam{rounded_lr,
                  static_cast<float>(lr / (1 - elementary::pow(recipe.beta1, t))),
                  static_cast<float>(1 / std::sqrt(1 - elementary::pow(recipe.beta2, t))),
                  average_with_decay(recipe.beta1),
                  of_square,
                  epsilon,
                  recipe.kind == OptimizerKind::adamw};
    }
    case OptimizerKind::rmsprop:
      return RmsProp{rounded_lr, momentum, of_square, epsilon};
    case OptimizerKind::rmsprop_tf:
      return RmsPropTf{rounded_lr, momentum, of_square, epsilon};
  }
  if (recipe.momentum == 0) {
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
