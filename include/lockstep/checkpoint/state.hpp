#pragma once

#include "lockstep/checkpoint/checkpoint.hpp"

namespace lockstep {

// Of the parameters and the buffers.
bool is_finite(const ModelState& state);

// Of the parameters and the buffers. The optimizer's slots are left out: a fault in one reaches the
// weights with the next update.
std::string weights_hash(const ModelSpec& spec, const ModelState& state);

struct FirstWeights {
  ModelState state;
  std::string hash;                       // of all that came from the file: the --init-hash
  std::vector<std::string> to_calibrate;  // those of ModelTraits::calibrated that no file gave
  std::vector<std::string> warnings;
};

// What --init-from stands for: itself, or the model.safetensors of a folder that is no run.
std::string weights_path(const std::string& init_from);

// The state before the first step: from the seed, or from the recipe's --init-from file.
FirstWeights first_weights(const Model& model, const Recipe& recipe);
// The same, for runs that keep nothing and so need not calibrate.
ModelState starting_state(const Model& model, const Recipe& recipe);

// The state in a checkpoint. Slots that it lacks start afresh.
ModelState restored_state(const Model& model, const std::vector<SlotSpec>& slots,
                          const Checkpoint& checkpoint);

// Gives every rank rank 0's state.
void share_state(World& world, const ModelSpec& spec, size_t slots, ModelState& state);

// The model's tensors under PyTorch's names.
std::vector<TensorView> model_tensors(const Checkpoint& checkpoint);

}  // namespace lockstep
