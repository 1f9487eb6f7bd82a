#pragma once

#include <memory>

#include "lockstep/config/learning_rate.hpp"
#include "lockstep/data/dataset.hpp"
#include "lockstep/nn/model.hpp"

namespace lockstep {

// A resolved recipe, with its data opened and all that follows from the two.
struct TrainingPlan {
  Recipe recipe;
  std::unique_ptr<Dataset> data;
  Model model;
  Batches batches;
  LearningRate lr;

  GrainShape largest_grain() const { return data->largest_grain(batches.span(0, 0).samples); }
};

// Takes the number of classes from the data where the recipe names none.
TrainingPlan make_plan(Recipe recipe, std::unique_ptr<Dataset> data, Assets assets = {});

// What a run takes over from its own checkpoint, or from the weights of --init-from.
struct Inheritance {
  Assets assets;
  Schema schema;
  bool is_from_other_run = false;
};

// Opens the recipe's data first. For `cache_folder`, see DataRequest.
TrainingPlan open_plan(const Recipe& recipe, Inheritance inherited = {},
                       const std::string& cache_folder = "");

// Opens `recipe.data` for a model that was trained on `schema`, and refuses what does not match.
std::unique_ptr<Dataset> open_matching_data(const Recipe& recipe, const Model& model,
                                            const Schema& schema, DataUse use,
                                            const std::string& cache_folder = "");

}  // namespace lockstep
