#include "lockstep/session/memory.hpp"

#include <algorithm>
#include <fstream>

#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/backend/cpu/node_memory.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

int64_t checkpoint_bytes(const TrainingPlan& plan) {
  const ModelSpec& spec = plan.model.spec();
  const int64_t copies = 1 + std::ssize(optimizer_slots(plan.recipe.optimizer));
  return (spec.parameter_floats * copies + spec.buffer_floats) * byte_size(DType::f32);
}

int64_t state_bytes(const TrainingPlan& plan) {
  const int64_t sum_and_gradient = byte_size(DType::i64) + byte_size(DType::f32);
  return checkpoint_bytes(plan) + plan.model.spec().parameter_floats * sum_and_gradient;
}

}  // namespace

int64_t RankMemory::total(int64_t threads, int64_t grains_in_flight) const {
  // One micro-batch runs while the next is read.
  return process + state + packed + snapshot + monitor +
         std::min(threads, grains_in_flight) * worker + 2 * grains_in_flight * grain;
}

RankMemory rank_memory(const TrainingPlan& plan, bool has_monitor) {
  const int64_t parameter_bytes = plan.model.spec().parameter_floats * byte_size(DType::f32);
  const CpuFootprint footprint =
      cpu_footprint(plan.model.spec(), plan.model.graph(plan.largest_grain(), Mode::train));
  // With the data open, this process holds all that a run does beside the parts below.
  return {.process = peak_resident_bytes(),
          .state = state_bytes(plan),
          .packed = footprint.packed_bytes,
          .snapshot = 2 * checkpoint_bytes(plan),
          .monitor = has_monitor ? checkpoint_bytes(plan) + 2 * parameter_bytes : 0,
          .worker = footprint.worker_bytes,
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
