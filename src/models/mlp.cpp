#include "models/architectures.hpp"

namespace lockstep {

ValueId add_linear_layers(Net& net, ValueId x) {
  x = net.flatten(x);
  int layer = 1;
  for (const int64_t width : net.recipe.hidden) {
    if (width == 0) {
      continue;
    }
    const std::string number = std::to_string(layer++);
    x = net.map(Relu{}, net.linear("fc" + number, x, width));
    x = net.dropout("dropout" + number, x, net.recipe.dropout);
  }
  return net.head("fc" + std::to_string(layer), x);
}

Architecture mlp_architecture() {
  const auto build = [](Net& net) { return add_linear_layers(net, net.samples()); };
  const auto resolve = [](ModelRecipe& recipe) {
    if (recipe.hidden.empty()) {
      recipe.hidden = {512, 256};
    }
  };
  return {.name = "mlp", .options = {"hidden"}, .build = build, .resolve = resolve};
}

}  // namespace lockstep
