#pragma once

#include "lockstep/nn/net.hpp"

namespace lockstep {

// A kind of model. Only `build` is required.
struct Architecture {
  std::string name;
  std::vector<std::string> options;  // those of architecture_settings() that it takes

  // Adds the inputs and the forward pass, and returns the output. If it counts no targets, the
  // recipe's --loss is put on that output, with the grain's next input as the targets.
  ValueId (*build)(Net&) = nullptr;

  // These go with the functions of models/registry.hpp.
  void (*resolve)(ModelRecipe&) = nullptr;
  void (*add_assets)(const ModelRecipe&, Assets&) = nullptr;
  void (*amend_needs)(const ModelRecipe&, const Assets&, DataNeeds&) = nullptr;
  void (*adapt_weights)(const Model&, std::vector<NamedTensor>&) = nullptr;
};

}  // namespace lockstep
