#include "lockstep/session/hardware.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/numerics.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

struct Cores {
  int64_t count = 0;
  std::string list;  // "0-3,8"
};

// The cores that the launcher bound this rank to, which may be far fewer than the node has.
Cores bound_cores() {
  const std::vector<int> cores = allowed_cores();
  if (cores.empty()) {
    return {1, "unknown"};
  }
  std::vector<std::string> ranges;
  for (auto first = cores.begin(); first != cores.end();) {
    auto last = std::adjacent_find(first, cores.end(), [](int a, int b) { return b > a + 1; });
    last -= last == cores.end() ? 1 : 0;
    ranges.push_back(last > first ? fmt::format("{}-{}", *first, *last) : std::to_string(*first));
    first = last + 1;
  }
  return {std::ssize(cores), join(ranges, ",")};
}

// The environment variable that shows that this job was given GPUs, as NAME=VALUE, or "".
std::string gpu_variable() {
  for (const char* name :
       {"SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE", "CUDA_VISIBLE_DEVICES"}) {
    const char* found = std::getenv(name);
    const std::string value = found == nullptr ? "" : found;
    const bool counts_none = value == "0" && std::string(name) == "SLURM_GPUS_ON_NODE";
    if (!value.empty() && value != "-1" && value != "NoDevFiles" && !counts_none) {
      return fmt::format("{}={}", name, value);
    }
  }
  return "";
}

// Sets `is_gpu` and `reason`. All ranks must make the same choice.
void choose_back_end(World& world, DeviceChoice choice, Hardware& hardware) {
  world.together([&] {
    const std::string obstacle = choice == DeviceChoice::cpu ? "--device cpu" : why_no_gpu();
    hardware.is_gpu = obstacle.empty();
    hardware.reason = choice == DeviceChoice::cuda ? "--device cuda" : "a GPU was found";
    if (hardware.is_gpu) {
      return;
    }
    hardware.reason = obstacle;
    if (choice == DeviceChoice::cuda) {
      refuse("--device cuda needs a GPU, but {}. Use --device cpu, or a node with a GPU", obstacle);
    }
    if (const std::string variable = gpu_variable();
        choice != DeviceChoice::cpu && !variable.empty()) {
      refuse("this job was given GPUs ({}), but {}. Mend that, or say --device cpu", variable,
             obstacle);
    }
  });
  const std::vector<std::string> cpu_reasons = world.gather(hardware.is_gpu ? "" : hardware.reason);
  const auto on_cpu = std::ranges::find_if_not(cpu_reasons, &std::string::empty);
  if (on_cpu != cpu_reasons.end() && std::ranges::count(cpu_reasons, "") > 0) {
    throw SharedError(ExitCode::bad_input,
                      fmt::format("some ranks have a GPU, but on rank {} {}. Give every rank one, "
                                  "or say --device cpu",
                                  on_cpu - cpu_reasons.begin(), *on_cpu));
  }
}

}  // namespace

Hardware open_hardware(World& world, const HardwareOptions& options, Precision precision) {
  Hardware hardware;
  choose_back_end(world, options.device, hardware);

  const Cores cores = bound_cores();
  // Ranks that are bound to the same cores split them.
  const std::string place = host_name() + " " + cores.list;
  const int64_t ranks_on_cores = std::ranges::count(world.gather(place), place);
  const int64_t own_cores = std::max<int64_t>(cores.count / ranks_on_cores, 1);
  hardware.threads = options.layout.threads > 0 ? options.layout.threads : own_cores;
  const int64_t spare_cores = hardware.is_gpu ? own_cores - 1 : hardware.threads / 2;
  hardware.loader_threads =
      static_cast<int>(options.loader_threads > 0 ? options.loader_threads
                                                  : std::clamp<int64_t>(spare_cores, 1, 16));

  if (hardware.is_gpu) {
    CudaOptions cuda = options.cuda;
    cuda.tf32 = precision == Precision::tf32;
    cuda.bf16 = precision == Precision::bf16;
    hardware.device = make_cuda_device(world, cuda);
    use_default_float_environment();  // NCCL may have loaded a site's plugins
  } else {
    world.together(
        [&] { hardware.device = make_cpu_device(world, static_cast<int>(hardware.threads)); });
  }

  std::vector<std::string> warnings = hardware.device->info().warnings;
  if (!hardware.is_gpu && hardware.threads * ranks_on_cores > cores.count) {
    warnings.push_back(fmt::format(
        "{} share {}, which slows them down. Lower --threads, or give each rank more cores "
        "(mpirun --bind-to none, srun --cpus-per-task)",
        counted(hardware.threads * ranks_on_cores, "thread"), counted(cores.count, "core")));
  }
  if (!hardware.is_gpu && precision == Precision::tf32) {
    warnings.emplace_back("a CPU has no TF32, so this job computes in fp32");
  }
  for (const std::string& lines : world.gather(join(warnings, "\n"))) {
    for (const std::string& warning : split(lines, '\n')) {
      if (std::ranges::count(hardware.warnings, warning) == 0) {
        hardware.warnings.push_back(warning);
      }
    }
  }
  hardware.ranks = world.gather(fmt::format("{}: {}; cores {}", host_name(),
                                            hardware.device->info().description, cores.list));
  return hardware;
}

std::string machine_fingerprint(const Device& device) {
  return fmt::format("numerics {}, {}", numerics_version(), device.info().fingerprint);
}

int64_t default_cpu_grains_in_flight(int64_t threads) {
  return cpu_grains_per_worker * threads;
}

int64_t cpu_grains_at_once(int64_t threads, int64_t grains_in_flight) {
  return cpu_teams(threads, grains_in_flight);
}

// getrusage() would also count the peak of the launcher that exec'd this program.
int64_t peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

}  // namespace lockstep
