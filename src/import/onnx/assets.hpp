#pragma once

#include <memory>

#include "import/onnx/initializer_roles.hpp"
#include "lockstep/nn/model.hpp"

// A run keeps its ONNX graph, less the values of the tensors in its state, and a hash of those
// values. So only its first step needs the file.

namespace lockstep::importing {

struct Imported {
  OnnxFile file;  // without the stored tensors' values
  Roles roles;
};

void add_onnx_assets(const ModelRecipe& recipe, Assets& assets);

// Parsed once for all the graphs of a model.
std::shared_ptr<const Imported> imported_from(const Assets& assets);

// The whole file, if it still holds what the assets were made from.
OnnxFile original_file(const Model& model);

// Takes the constant buffers out of a state_dict.
void adapt_onnx_weights(const Model& model, std::vector<NamedTensor>& tensors);

}  // namespace lockstep::importing
