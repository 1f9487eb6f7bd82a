// The ResNets (He et al.), with torchvision's names.

#include "lockstep/core/format.hpp"
#include "lockstep/nn/vision_layers.hpp"
#include "models/architectures.hpp"

namespace lockstep {
namespace {

struct ResNetConfig {
  std::vector<int> blocks;  // in each stage; a stage halves the maps and doubles the channels
  int64_t channels = 64;    // of the stem and the first stage
  bool bottlenecks = false;
  bool small_stem = false;  // for small images: 3x3, and neither stride nor pool
};

ResNetConfig resnet_config(const std::string& name) {
  if (name == "resnet20") {
    return {.blocks = {3, 3, 3}, .channels = 16, .small_stem = true};
  }
  if (name == "resnet18") {
    return {.blocks = {2, 2, 2, 2}};
  }
  return {.blocks = {3, 4, 6, 3}, .bottlenecks = true};
}

ValueId add_resnet_stem(Net& net, const ResNetConfig& config, ValueId x) {
  const int64_t filters = scaled_channels(net, config.channels);
  if (config.small_stem) {
    return net.map(Relu{}, add_normed_conv(net, x, {"conv1", "bn1", filters, 3}));
  }
  x = net.map(Relu{}, add_normed_conv(net, x, {"conv1", "bn1", filters, 7, 2}));
  return net.max_pool("maxpool", x, {.size = 3, .stride = 2, .padding = 1});
}

// The convolutions of a block's main path.
std::vector<NormedConv> residual_path(const ResNetConfig& config, const std::string& name,
                                      int64_t width, int64_t stride) {
  const auto numbered = [&](int number, int64_t filters, int64_t size, int64_t step) {
    return NormedConv{fmt::format("{}.conv{}", name, number), fmt::format("{}.bn{}", name, number),
                      filters, size, step};
  };
  if (config.bottlenecks) {
    return {numbered(1, width, 1, 1), numbered(2, width, 3, stride), numbered(3, 4 * width, 1, 1)};
  }
  return {numbered(1, width, 3, stride), numbered(2, width, 3, 1)};
}

ValueId add_residual_block(Net& net, const ResNetConfig& config, const std::string& name, ValueId x,
                           int64_t width, int64_t stride) {
  const std::vector<NormedConv> path = residual_path(config, name, width, stride);
  ValueId y = add_normed_conv(net, x, path[0]);
  for (size_t i = 1; i < path.size(); ++i) {
    y = add_normed_conv(net, net.map(Relu{}, y), path[i]);
  }
  const int64_t filters = path.back().filters;
  if (stride != 1 || filters != net.shape(x)[1]) {
    x = add_normed_conv(net, x,
                        {name + ".downsample.0", name + ".downsample.1", filters, 1, stride});
  }
  net.layer = name;
  return net.map(Relu{}, net.add(y, x));
}

ValueId build_resnet(Net& net) {
  const ResNetConfig config = resnet_config(net.recipe.name);
  ValueId x = add_resnet_stem(net, config, net.images(1));
  if (net.recipe.vision.codes > 0) {
    x = add_quantiser(net, x);
  }
  for (int stage = 0; stage < std::ssize(config.blocks); ++stage) {
    const int64_t width = scaled_channels(net, config.channels << stage);
    for (int block = 0; block < config.blocks[stage]; ++block) {
      const std::string name = fmt::format("layer{}.{}", stage + 1, block);
      x = add_residual_block(net, config, name, x, width, stage > 0 && block == 0 ? 2 : 1);
    }
  }
  return add_pooled_head(net, "fc", x);
}

void resolve_resnet(ModelRecipe& recipe) {
  resolve_vision(recipe);
  resolve_quantiser(recipe.vision);
}

}  // namespace

Architecture resnet_architecture(int depth) {
  std::vector<std::string> options = vision_options;
  options.insert(options.end(), {"vq-codes", "vq-splits", "vq-norm", "vq-alpha", "vq-beta",
                                 "vq-gamma", "vq-replace", "vq-replace-every"});
  return {.name = "resnet" + std::to_string(depth),
          .options = options,
          .build = build_resnet,
          .resolve = resolve_resnet};
}

}  // namespace lockstep
