#pragma once

#include <map>
#include <memory>
#include <vector>

#include "lockstep/backend/device.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

// Keeps what a model's forward pass writes to its own tensors, such as a spectral norm's vectors.
// The step's first grain decides, as rank 0 does under DDP, and every rank computes that itself.
class StateWriter {
 public:
  StateWriter(Device& device, const TrainingPlan& plan);

  // Between the step's finish() and its update(). Not collective.
  void write(int64_t step);

 private:
  Program& program(int64_t rows);

  Device& device_;
  const TrainingPlan& plan_;
  std::vector<Value> tensors_;
  std::map<int64_t, std::unique_ptr<Program>> programs_;  // by rows
};

}  // namespace lockstep
