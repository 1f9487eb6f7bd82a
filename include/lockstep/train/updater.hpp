#pragma once

#include <memory>
#include <vector>

#include "lockstep/backend/device.hpp"
#include "lockstep/optim/parameter_state.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

// Applies the recipe's optimizer to the gradient that a device has summed.
class Updater {
 public:
  Updater(Device& device, const TrainingPlan& plan);

  struct Step {
    int64_t step;  // finished ones
    double lr;
    double gradient_scale;
    bool is_first;  // no earlier step has made an update
  };

  // `parameters` are in the order of the spec. Collective if the state is sharded.
  void update(const Step& step, const std::vector<ParameterState>& parameters);

 private:
  // Each gives a rule to every range of consecutive parameters that can share one.
  std::vector<ParamGroup> muon_direction_rules() const;
  std::vector<ParamGroup> rules(const Step& step,
                                const std::vector<ParameterState>& parameters) const;

  Device& device_;
  const OptimizerRecipe& recipe_;
  const ModelSpec& spec_;
  std::vector<std::vector<GroupFactor>> lr_factors_;  // by parameter
  std::unique_ptr<Program> orthogonalization_;        // these two: Muon's own matrices
  std::vector<Value> directions_;
};

}  // namespace lockstep
