#pragma once

#include <memory>

#include "import/onnx/initializer_roles.hpp"
#include "lockstep/nn/net.hpp"

// A run keeps its ONNX graph, less the values of the tensors in its state, and a hash of those
// values. So only its first step needs the file.

namespace lockstep::importing {

// In the metadata of a file that `export` wrote: its nodes apply --mean and --std; and the
// --divide-by that its weights were trained with.
inline const std::string normalizes_key = "lockstep.normalizes";
inline const std::string divisor_key = "lockstep.divide_by";

struct Imported {
  OnnxFile file;  // without the stored tensors' values
  Roles roles;
};

void add_onnx_assets(const ModelRecipe& recipe, Assets& assets);

// A run of checkpoint format 1 or 2 may have begun with a model that is now refused.
bool began_unchecked(const Assets& assets);

// Such a run must still open, so it gets the message as a warning.
void refuse_new_run(Net& net, const std::string& message);

// Parsed once for all the graphs of a model.
std::shared_ptr<const Imported> imported_from(const Assets& assets);

// The whole file, if it still holds what the assets were made from.
OnnxFile original_file(const Model& model);

// Takes the constant buffers out of a state_dict.
void adapt_onnx_weights(const Model& model, std::vector<NamedTensor>& tensors);

}  // namespace lockstep::importing
