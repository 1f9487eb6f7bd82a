#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lockstep/checkpoint/state.hpp"
#include "lockstep/data/tokenizer.hpp"

// What --init-from names: a run, a checkpoint, an export, or the weights of another program.

namespace lockstep {

// What weights were trained with, as far as their files say.
struct WeightDescription {
  Recipe recipe;  // an option that the files do not give has its default, or is unset
  Schema schema;
  Assets tokenizer;
};

struct SavedWeights {
  std::string origin;
  std::vector<NamedTensor> tensors;
  WeightDescription description;
};

// saved_weights.cpp
SavedWeights read_saved_weights(const ModelRecipe& recipe);
WeightDescription describe_weights(const ModelRecipe& recipe);

// weight_notes.cpp

// The options that a trained tensor's shape or meaning depends on. Each is unset by default.
inline const std::vector<std::string> inherited_model_options = {
    "hidden",     "width-multiplier", "bn-epsilon",   "vq-codes",
    "vq-splits",  "vq-norm",          "layers",       "heads",
    "width",      "feed-forward",     "context",      "bias",
    "vocabulary", "dense-couplings",  "conv-filters", "conv-blocks"};
inline const std::vector<std::string> inherited_data_options = {"mean", "std"};

// The option of this name, bound to `recipe`.
Setting recipe_setting(Recipe& recipe, const std::string& name);

// None for another program's metadata. `origin` names the file in messages.
std::optional<WeightDescription> parse_weight_notes(const WeightNotes& notes,
                                                    const std::string& origin);

// pretrained_config.cpp

// From the config.json of Hugging Face or timm beside the file `weights`; empty if there is none.
// Refuses a model that computes anything other than `recipe`'s architecture does.
WeightDescription read_pretrained_config(const std::string& weights, const ModelRecipe& recipe);

}  // namespace lockstep
