#pragma once

#include <string>

#include "lockstep/runtime/training_plan.hpp"
#include "lockstep/session/hardware.hpp"

namespace lockstep {

// What one rank of a job has.
struct RankResources {
  bool is_gpu = false;
  int64_t threads = 1;           // of a CPU rank
  int64_t grains_in_flight = 0;  // 0 unless the user has stated them
  int64_t gpu_bytes = 0;         // that it can use
  int64_t host_bytes = 0;        // of the node, for all its ranks together
  int64_t ranks_on_host = 1;
  bool saves = true;
};

// What this machine gives a rank, unless the options state its memory. `gpu_bytes` is as above, or
// 0 for a CPU rank.
RankResources resources_of(const HardwareOptions& options, int64_t gpu_bytes,
                           int64_t ranks_on_host);

// The parts of the peak memory of the rank that needs the most, in bytes.
struct RankMemory {
  int64_t process = 0;      // the program, its libraries, the opened data and the waiting samples
  int64_t snapshot = 0;     // of the state, which a checkpoint is written from
  int64_t state = 0;        // weights, optimizer slots, the sums and the gradient
  int64_t copies = 0;       // of the weights, as the kernels read them
  int64_t activations = 0;  // and scratch, of the grains that run at once

  int64_t on_host() const { return process + snapshot; }
  int64_t on_device() const { return state + copies + activations; }
};

// How a job makes its model fit. None of it changes a bit.
struct MemoryPlan {
  Sharding sharding = Sharding::none;
  bool recomputes = false;
  bool has_snapshot = true;      // if not, training waits while a checkpoint is written
  int64_t grains_in_flight = 0;  // 0 leaves it to the device
  RankResources resources;
  RankMemory memory;
  std::string obstacle;  // if the model does not fit here: the sizes, and what would do

  // On a GPU, or else in all.
  int64_t needed_bytes() const;
  // The choices in words.
  std::string text() const;
};

// Takes the fastest way that the options allow and that leaves some room, on every rank of `world`.
// It goes by options.layout.ranks, and allocates nothing of the model's size. Collective.
MemoryPlan plan_memory(World& world, const TrainingPlan& plan, const HardwareOptions& options,
                       const RankResources& resources);

}  // namespace lockstep
