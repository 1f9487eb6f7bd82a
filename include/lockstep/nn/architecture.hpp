#pragma once

#include "lockstep/nn/net.hpp"

namespace lockstep {

// A kind of model. To add one, write a file like models/cnn.cpp, and list its function in
// models/architectures.hpp and models/registry.cpp. Only `name` and `build` are required.
struct Architecture {
  std::string name;                  // the value of --model
  std::vector<std::string> options;  // the options of architecture_settings() that it accepts
  SampleKind samples = SampleKind::arrays;

  // Adds the inputs and the forward pass, and returns the output.
  ValueId (*build)(Net&) = nullptr;
  // Checks the options and fills in their defaults.
  void (*resolve)(ModelRecipe&) = nullptr;
  // Reads the files that checkpoints must store with the model, such as an ONNX graph.
  void (*add_assets)(const ModelRecipe&, Assets&) = nullptr;
  // Adjusts what the model asks of its data, where that depends on the options or the assets.
  void (*amend_needs)(const ModelRecipe&, const Assets&, DataNeeds&) = nullptr;
  // Converts the names and shapes in an --init-from file to the model's.
  void (*adapt_weights)(const Model&, std::vector<NamedTensor>&) = nullptr;
};

}  // namespace lockstep
