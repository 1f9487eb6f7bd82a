#pragma once

#include <map>
#include <string>

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

// Checks the parameters and the buffers.
bool is_finite(const ModelState& state);

// Hashes the parameters and the buffers. The optimizer's slots are left out: corruption in a slot
// reaches the weights with the next update.
std::string weights_hash(const ModelSpec& spec, const ModelState& state);

// The state in a checkpoint. Optimizer slots that the checkpoint lacks get their initial values.
ModelState restored_state(const Model& model, const std::vector<SlotSpec>& slots,
                          const Checkpoint& checkpoint);

// Broadcasts rank 0's state.
void broadcast_state(World& world, const ModelSpec& spec, size_t slots, ModelState& state);

// The model's tensors under PyTorch's names.
std::vector<TensorView> model_tensors(const Checkpoint& checkpoint);

struct FirstWeights {
  ModelState state;
  std::string hash;                       // of everything loaded from the file: the --init-hash
  std::vector<std::string> to_calibrate;  // the ModelTraits::calibrated tensors that no file gave
  std::vector<std::string> warnings;
};

// From the seed, or from the recipe's --init-from file.
FirstWeights first_weights(const Model& model, const Recipe& recipe);

// The tokenizer and the schema of the run or export that --init-from names, or nothing. With other
// ones, the rows of its weights would stand for other tokens, columns or classes. Collective.
Inheritance inherit_from_weights(World& world, const Recipe& recipe);

using WeightNotes = std::map<std::string, std::string>;

WeightNotes weight_notes(const RunRecord& record);

// Empty if the notes have no tokenizer. `origin` names their file in messages.
Assets noted_tokenizer(const WeightNotes& notes, const std::string& origin);

// Compares the noted options with the recipe's. Refuses another --heads, which changes the meaning
// of the weights, and returns warnings about options that only change the results.
std::vector<std::string> check_noted_options(const WeightNotes& notes, const Recipe& recipe,
                                             const std::string& origin);

}  // namespace lockstep
