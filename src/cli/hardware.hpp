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
  double hang_timeout = default_hang_timeout;
};

SettingGroup hardware_settings(HardwareOptions& options);

// The device that this rank took, and why.
struct Hardware {
  std::unique_ptr<Device> device;
  bool is_gpu = false;
  std::string reason;
  int64_t threads = 1;  // workers of the CPU back end
  int loader_threads = 1;
  std::vector<std::string> ranks;     // each rank's host, device and cores
  std::vector<std::string> warnings;  // of all ranks, each once
};

// Collective.
Hardware take_hardware(World& world, const HardwareOptions& options, Precision precision);

// What has to be alike for the promise to hold.
std::string machine_fingerprint(const Device& device);

void print_hardware(std::FILE* stream, const Hardware& hardware);

}  // namespace lockstep
