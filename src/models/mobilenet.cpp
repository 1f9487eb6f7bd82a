// MobileNet v1 (Howard et al.), with the names of timm's mobilenetv1_100.

#include "lockstep/core/format.hpp"
#include "lockstep/nn/vision_layers.hpp"
#include "models/architectures.hpp"

namespace lockstep {
namespace {

constexpr int mobilenet_blocks[] = {1, 2, 2, 6, 2};  // in each stage

ValueId add_relu6_conv(Net& net, ValueId x, const NormedConv& layers) {
  return net.map(Clip{0, 6}, add_normed_conv(net, x, layers));
}

ValueId add_separable_block(Net& net, const std::string& name, ValueId x, int64_t filters,
                            int64_t stride) {
  const int64_t channels = net.shape(x)[1];
  x = add_relu6_conv(net, x, {name + ".conv_dw", name + ".bn1", channels, 3, stride, channels});
  return add_relu6_conv(net, x, {name + ".conv_pw", name + ".bn2", filters});
}

ValueId build_mobilenet(Net& net) {
  ValueId x = net.images(1);
  x = add_relu6_conv(net, x, {"conv_stem", "bn1", scaled_channels(net, 32), 3, 2});
  for (int stage = 0; stage < std::ssize(mobilenet_blocks); ++stage) {
    const int64_t filters = scaled_channels(net, int64_t{64} << stage);
    for (int block = 0; block < mobilenet_blocks[stage]; ++block) {
      const int64_t stride = stage > 0 && block == 0 ? 2 : 1;
      x = add_separable_block(net, fmt::format("blocks.{}.{}", stage, block), x, filters, stride);
    }
  }
  return add_pooled_head(net, "classifier", x);
}

}  // namespace

Architecture mobilenet_architecture() {
  return {.name = "mobilenet_v1",
          .options = vision_options,
          .build = build_mobilenet,
          .resolve = resolve_vision};
}

}  // namespace lockstep
