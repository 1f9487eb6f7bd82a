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

int64_t checkpoint_bytes(const TrainingPlan& plan) {
  const ModelSpec& spec = plan.model.spec();
  const int64_t copies = 1 + std::ssize(optimizer_slots(plan.recipe.optimizer));
  return (spec.parameter_floats * copies + spec.buffer_floats + spec.average_floats) *
         byte_size(DType::f32);
}

int64_t state_bytes(const TrainingPlan& plan) {
  const int64_t sum_and_gradient = byte_size(DType::i64) + byte_size(DType::f32);
  return checkpoint_bytes(plan) + plan.model.spec().parameter_floats * sum_and_gradient;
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

int64_t RankMemory::total(int64_t threads, int64_t grains_in_flight) const {
  // One micro-batch runs while the next is read.
  return process + state + packed + snapshot + monitor +
         cpu_teams(threads, grains_in_flight) * team + threads * thread +
         2 * grains_in_flight * grain;
}

RankMemory rank_memory(const TrainingPlan& plan, bool has_monitor) {
  const int64_t parameter_bytes = plan.model.spec().parameter_floats * byte_size(DType::f32);
  const CpuFootprint footprint = cpu_footprint(plan.model.graph(plan.largest_grain(), Mode::train));
  // With the data open, this process holds all that a run does beside the parts below.
  return {.process = peak_resident_bytes(),
          .state = state_bytes(plan),
          .packed = footprint.packed_bytes,
          .snapshot = 2 * checkpoint_bytes(plan),
          .monitor = has_monitor ? parameter_bytes : 0,
          .team = footprint.team_bytes,
          .thread = footprint.thread_bytes,
          .grain = footprint.input_bytes};
}

void check_memory(const TrainingPlan& plan, const World& world, DeviceChoice device) {
  const NodeMemory node = node_memory();
  const int64_t ranks = world.local_size();
  // Every rank keeps a copy of the state on the host. The rest lies on its GPU, if it has one.
  const int64_t with_gpus = ranks * checkpoint_bytes(plan);
  const int64_t without_gpus = with_gpus + ranks * state_bytes(plan);
  if (without_gpus <= node.bytes) {
    return;
  }
  const bool has_gpu = device != DeviceChoice::cpu && why_no_gpu().empty();
  if (const int64_t needed = has_gpu ? with_gpus : without_gpus; needed > node.bytes) {
    refuse("a model of {} needs at least {}{} and {}; make it smaller, or {}",
           counted(plan.model.spec().parameter_count(), "parameter"), bytes_text(needed),
           ranks > 1 ? fmt::format(" for {} ranks", ranks) : "", node.text(),
           ranks > 1 ? "run fewer ranks a node, with more threads" : "ask for more memory");
  }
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
