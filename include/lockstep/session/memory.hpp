#pragma once

#include <cstdint>

#include "lockstep/runtime/training_plan.hpp"
#include "lockstep/session/hardware.hpp"

namespace lockstep {

// The parts of rank 0's peak memory in a CPU run, in bytes. Other ranks need no `monitor` and half
// of `snapshot`.
struct RankMemory {
  int64_t process = 0;   // the program, its libraries and the opened data
  int64_t state = 0;     // weights, optimizer slots, the sums and the averaged gradient
  int64_t packed = 0;    // copies of the weights in the kernels' layouts
  int64_t snapshot = 0;  // the copy that a checkpoint is written from, and the file's image
  int64_t monitor = 0;   // copies of the state, the gradient and the weights before the update
  int64_t worker = 0;    // the arena and the scratch of each busy worker
  int64_t grain = 0;     // the samples of each grain that is held

  int64_t total(int64_t threads, int64_t grains_in_flight) const;
};

RankMemory rank_memory(const TrainingPlan& plan, bool has_monitor);

// Refuses a model whose state the ranks of this node cannot hold. It reads only the model's sizes.
void check_memory(const TrainingPlan& plan, const World& world, DeviceChoice device);

int64_t peak_resident_bytes();

}  // namespace lockstep
