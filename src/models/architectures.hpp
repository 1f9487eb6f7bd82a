#pragma once

#include "lockstep/nn/architecture.hpp"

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

}  // namespace lockstep
