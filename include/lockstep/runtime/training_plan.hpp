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
// Opens the recipe's data first. `assets` are those of the run being resumed, if any.
TrainingPlan open_plan(const Recipe& recipe, Assets assets = {});

// Opens `recipe.data` for an existing model, and refuses samples or targets that do not match it.
std::unique_ptr<Dataset> open_matching_data(const Recipe& recipe, const Model& model,
                                            const std::vector<std::string>& class_names,
                                            const std::vector<std::string>& feature_names,
                                            DataUse use);

}  // namespace lockstep
