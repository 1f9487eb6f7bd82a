#pragma once

#include "lockstep/nn/net.hpp"

// The built-in models. Each has a file here, and an entry in registry.cpp.

namespace lockstep {

Architecture mlp_architecture();
Architecture cnn_architecture();
Architecture mobilenet_architecture();
Architecture resnet_architecture(int depth);
Architecture gpt_architecture();
Architecture transformer_architecture();
Architecture bruno_architecture();

// The layers of mlp, from x {N, ...} to the model's output.
ValueId add_linear_layers(Net& net, ValueId x);

// The vector quantisation layer of the ResNets (quantiser.cpp). It splits each pixel's channels of
// x {N, C, H, W} into vectors, and replaces each by its nearest code. The gradient passes straight
// through to x; the layer's own losses train only the codebook.
ValueId add_quantiser(Net& net, ValueId x);
void resolve_quantiser(VisionRecipe& recipe);

}  // namespace lockstep
