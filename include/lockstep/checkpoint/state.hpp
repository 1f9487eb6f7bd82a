#pragma once

#include <map>
#include <string>

#include "lockstep/backend/device.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

bool is_finite(std::span<const float> values);
// Checks the parameters and the buffers.
bool is_finite(const ModelState& state);

// Fills `values` with the elements of one of the state's arrays, from `first` on.
using StateReader = std::function<void(StateArray, int64_t first, std::span<float> values)>;

// The tensors of a state, with the names used in files.
std::vector<LazyTensor> name_tensors(const ModelSpec& spec, const std::vector<SlotSpec>& slots,
                                     bool has_average, int64_t step, const StateReader& read);
// The parameters and the buffers of `state`, which must outlive the result, as of step 0.
std::vector<LazyTensor> name_weights(const ModelSpec& spec, const ModelState& state);

// Refuses a checkpoint whose weights are not those of this model.
void check_fits(const Model& model, const Checkpoint& checkpoint);

// Writes rank 0's `tensors` to every rank's device, a piece at a time. Optimizer slots that they
// lack get their initial values, and averages start from the weights. Collective.
void load_state(World& world, Device& device, const ModelSpec& spec,
                const std::vector<SlotSpec>& slots, const std::vector<LazyTensor>& tensors);

// Replaces the model's tensors with their averages, in a run that has --ema-decay.
void use_average(Checkpoint& checkpoint);

// The model's tensors under PyTorch's names.
std::vector<LazyTensor> model_tensors(const Checkpoint& checkpoint);

struct FirstWeights {
  ModelState state;                       // only its parameters and buffers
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
