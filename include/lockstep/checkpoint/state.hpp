#pragma once

#include <map>
#include <string>

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

// Checks the parameters and the buffers.
bool is_finite(const ModelState& state);

// Hashes the parameters, the buffers and any average. The optimizer's slots are left out:
// corruption in a slot reaches the weights with the next update.
std::string weights_hash(const ModelSpec& spec, const ModelState& state);

// The state in a checkpoint. Optimizer slots that the checkpoint lacks get their initial values,
// and averages start from the weights.
ModelState restored_state(const Model& model, const std::vector<SlotSpec>& slots,
                          const Checkpoint& checkpoint);

// Replaces the model's tensors with their averages, in a run that has --ema-decay.
void use_average(Checkpoint& checkpoint);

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

// What the weights of --init-from were trained with. Returns their tokenizer and schema: with other
// ones, their rows would stand for other tokens, columns or classes. Gives `recipe`, which is not
// yet resolved, the options that the weights depend on, where it does not state them. Collective.
Inheritance inherit_from_weights(World& world, Recipe& recipe);

// For a resume. Takes those same options from the run's stored recipe, as the file may be gone.
void keep_inherited_options(const Recipe& stored, Recipe& recipe);

// Refuses data that would give the weights of --init-from another meaning although its shapes fit.
// `trained` is the inherited schema, and `found` that of the data which `recipe` opened.
void check_inherited_schema(const Schema& trained, const Schema& found, const Recipe& recipe);

// The metadata with which an export describes its weights to --init-from.
using WeightNotes = std::map<std::string, std::string>;

WeightNotes weight_notes(const RunRecord& record);

}  // namespace lockstep
