#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/config/layout.hpp"
#include "lockstep/runtime/grain_runner.hpp"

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

// The build, the C library and the device: all that must match for equal bits.
std::string machine_fingerprint(const Device& device);

// The micro-batch of a CPU rank whose layout leaves it open.
int64_t default_cpu_grains_in_flight(int64_t threads);

}  // namespace lockstep
