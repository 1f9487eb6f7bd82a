#include "models/architectures.hpp"

namespace lockstep {
namespace {

ValueId build_cnn(Net& net) {
  ValueId x = net.images(4);
  for (const int block : {1, 2}) {
    const std::string number = std::to_string(block);
    x = net.conv("conv" + number, x, int64_t{32} * block, {.size = 3, .padding = 1});
    x = net.map(Relu{}, net.batch_norm("bn" + number, x));
    x = net.max_pool("pool" + number, x, {.size = 2, .stride = 2});
  }
  return add_linear_layers(net, x);
}

void resolve_cnn(ModelRecipe& recipe) {
  if (recipe.hidden.empty()) {
    recipe.hidden = {128};
  }
}

}  // namespace

Architecture cnn_architecture() {
  return {.name = "cnn", .options = {"hidden"}, .build = build_cnn, .resolve = resolve_cnn};
}

}  // namespace lockstep
