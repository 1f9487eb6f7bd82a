#pragma once

#include <memory>

#include "import/aten/file.hpp"
#include "lockstep/nn/net.hpp"

// A run keeps the file's description, which has each tensor's checksum, and its constants. So only
// its first step needs the file, and only rank 0 reads the weights.

namespace lockstep::aten {

struct CapturedModel {
  Description description;
  std::map<std::string, Tensor> constants;  // with the counters
};

void add_captured_assets(const ModelRecipe& recipe, Assets& assets);

// Parsed once for all the graphs of a model.
std::shared_ptr<const CapturedModel> captured_from(const Assets& assets);

// Gives the initial values of a model's tensors. It opens the file at their first use.
std::function<WeightInit(const TensorEntry&)> initial_values(const Model& model);

// Takes the constants out of a state_dict.
void adapt_captured_weights(const Model& model, std::vector<NamedTensor>& tensors);

}  // namespace lockstep::aten
