#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/config/layout.hpp"
#include "lockstep/runtime/grain_runner.hpp"

namespace lockstep {

enum class DeviceChoice { automatic, cpu, cuda };

// --shard: `on` shards the integer sums only where that is free or needed, and `full` always.
enum class ShardChoice { automatic, on, off, full };
enum class RecomputeChoice { automatic, on, off };

struct HardwareOptions {
  DeviceChoice device = DeviceChoice::automatic;
  CudaOptions cuda;
  Layout layout;
  ShardChoice shard = ShardChoice::automatic;
  RecomputeChoice recompute = RecomputeChoice::automatic;
  int64_t memory_bytes = 0;  // of each GPU, or of each CPU rank; 0 for what there is
  Collectives collectives = Collectives::automatic;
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

int64_t peak_resident_bytes();

}  // namespace lockstep
