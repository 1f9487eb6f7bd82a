#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/config/layout.hpp"
#include "lockstep/runtime/grain_runner.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

enum class DeviceChoice { automatic, cpu, cuda };

struct HardwareOptions {
  DeviceChoice device = DeviceChoice::automatic;
  CudaOptions cuda;
  Layout layout;
  int64_t loader_threads = 0;
  double hang_timeout = default_hang_timeout;  // for the World's owner to set
};

// The device that this rank uses, and why.
struct Hardware {
  std::shared_ptr<Device> device;
  bool is_gpu = false;
  std::string reason;
  int64_t threads = 1;  // workers of the CPU back end
  int loader_threads = 1;
  std::vector<std::string> ranks;     // each rank's host, device and cores
  std::vector<std::string> warnings;  // of all ranks, each once
};

// Collective.
Hardware open_hardware(World& world, const HardwareOptions& options, Precision precision);

// The numerics version and the device: all that must match for equal bits.
std::string machine_fingerprint(const Device& device);

// The micro-batch of a CPU rank whose layout leaves it open.
int64_t default_cpu_grains_in_flight(int64_t threads);
// How many of those grains run side by side, each on a team of the threads.
int64_t cpu_grains_at_once(int64_t threads, int64_t grains_in_flight);

// The parts of rank 0's peak memory in a CPU run, in bytes. Other ranks need no `monitor` and half
// of `snapshot`.
struct RankMemory {
  int64_t process = 0;   // the program, its libraries and the opened data
  int64_t state = 0;     // weights, optimizer slots, the sums and the averaged gradient
  int64_t packed = 0;    // copies of the weights in the kernels' layouts
  int64_t snapshot = 0;  // the copy that a checkpoint is written from, and the file's image
  int64_t monitor = 0;   // the weights before the update
  int64_t team = 0;      // the arena and the scratch of each grain that is running
  int64_t thread = 0;    // each thread's own scratch
  int64_t grain = 0;     // the samples of each grain that is held

  int64_t total(int64_t threads, int64_t grains_in_flight) const;
};

RankMemory rank_memory(const TrainingPlan& plan, bool has_monitor);

// Refuses a model whose state the ranks of this node cannot hold. It reads only the model's sizes.
void check_memory(const TrainingPlan& plan, const World& world, DeviceChoice device);

int64_t peak_resident_bytes();

}  // namespace lockstep
