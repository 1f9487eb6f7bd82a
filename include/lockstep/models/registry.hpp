#pragma once

#include "lockstep/nn/model.hpp"

// From the value of --model to a built-in or imported architecture.

namespace lockstep {

// Checks the model's name and options, and gives them their defaults.
void resolve_model(ModelRecipe& recipe);

// Adds what the recipe's files hold, such as an ONNX graph, to the assets that a run already has.
void add_model_assets(const ModelRecipe& recipe, Assets& assets);

DataNeeds data_needs(const ModelRecipe& recipe, const Assets& assets);

// Refuses samples that the model cannot take.
Model make_model(const Recipe& recipe, SampleShapes shapes, Assets assets = {});

}  // namespace lockstep
