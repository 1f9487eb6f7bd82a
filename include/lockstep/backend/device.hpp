#pragma once

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "lockstep/backend/state_layout.hpp"
#include "lockstep/backend/statistics.hpp"
#include "lockstep/compiler/schedule.hpp"
#include "lockstep/core/grain.hpp"
#include "lockstep/graph/model_spec.hpp"
#include "lockstep/optim/optimizer.hpp"

namespace lockstep {

struct DeviceInfo {
  std::string kind;         // "cpu" or "cuda"
  std::string description;  // for the start-up lines, as "cpu, 2 threads"
  std::string fingerprint;  // all that can change a bit: libraries, instruction set, GPU model
  std::vector<std::string> warnings;
  int64_t memory_bytes = 0;  // of a GPU: what this rank may use of it
};

// What a library chose to compute one problem with. Equal bits need equal plans.
struct KernelPlan {
  std::string problem;   // all that the choice depends on, as "matmul bf16 nt 8192x768x2304 bias"
  std::string plan;      // the engine or algorithm, and its workspace
  std::string fallback;  // why a plain kernel runs in place of a fast one; names no shape or layer
};

// How much of a feature map the ActivationStats instructions read: nothing, its centre pixel or
// all.
enum class StatsScope { off, centre, whole };

// What changes from step to step. Programs read it from memory, so one serves for all steps.
struct StepConstants {
  int64_t step = 0;
  float loss_seed = 1;                       // the gradient of each sample's loss
  std::vector<double> quantum_by_parameter;  // or empty, where gradients are of the order of 1
  bool sums_gradients = true;                // false for a pass that only has totals and outputs
  // If set, outputs have their values only after finish(), which saves run() a wait. Until then a
  // job's vector of outputs may be moved, but not resized or destroyed.
  bool defers_outputs = false;
  StatsScope stats = StatsScope::off;
  // The batch's samples, and then the sums over it that the model asks for; see BatchCounter.
  std::array<float, BatchValue::count> batch_values = {};
  // The most grains that any rank runs in the pass. Under Sharding::full, each is a collective.
  int64_t grains_per_rank = 1;
  // If set, no call of the pass is collective, and finish() gives only this rank's digest and
  // maxima.
  bool digests = false;

  double quantum(size_t parameter) const {
    return quantum_by_parameter.empty() ? 0x1p-40 : quantum_by_parameter[parameter];
  }
};

// The same on every rank.
struct StepSums {
  std::vector<double> totals;  // the first ModelSpec::reported_totals
  std::vector<float> largest;  // for each parameter, over all grains' gradients; Inf or NaN if any
  double gradient_norm = 0;
  double communication_seconds = 0;  // this rank's own: not hidden behind computation
  uint64_t digest = 0;               // see digest_term()
};

// How a device is to run a model, beside the state's layout.
struct ProgramOptions {
  // Training computes most activations twice in place of keeping them, with the same bits.
  bool recomputes = false;
};

// What a graph needs on a device, beside the model's state and the sums. It is found without
// touching any of that memory.
struct Footprint {
  int64_t copy_bytes = 0;    // copies of the weights, as the kernels read them
  int64_t grain_bytes = 0;   // the arena and the scratch of each grain that is running
  int64_t thread_bytes = 0;  // each CPU thread's own scratch
  int64_t input_bytes = 0;   // of each grain that waits its turn
};

// A graph compiled for one device. It runs one grain on one worker, and allocates nothing.
class Program {
 public:
  virtual ~Program() = default;
  virtual const Schedule& schedule() const = 0;
  // How many grains a rank should hold at once, where the user does not say. At least 1.
  virtual int64_t default_grains_in_flight() const = 0;
  // How many of so many grains run on different parts of the processor at once.
  virtual int64_t grains_at_once(int64_t /*in_flight*/) const { return 1; }
  // Empty for an instruction that calls no library.
  virtual std::vector<KernelPlan> plans(size_t /*instruction*/) const { return {}; }
};

struct GrainJob {
  Program* program = nullptr;
  const Grain* grain = nullptr;
  std::vector<Tensor>* outputs = nullptr;  // if set, receives the graph's outputs
  bool ends_step = false;  // in the rank's last micro-batch, so complete buckets may be reduced
};

// An operand's elements, as to_floats() orders them.
using OperandReader = std::function<std::vector<float>(const Operand&)>;
// Called after an instruction, while its inputs are still intact. Returning false ends the trace.
using Tracer = std::function<bool(const Instruction&, const OperandReader&)>;

// One rank's processor, with the model's state in its memory. A step is begin(), run() for each
// micro-batch, finish() and update(). Until update(), no state has changed.
class Device {
 public:
  virtual ~Device() = default;
  virtual const DeviceInfo& info() const = 0;

  // None of these seven is collective.

  // Makes room for a model, whose state must then be written. Programs of an earlier one must have
  // been destroyed.
  void allocate(const ModelSpec& spec, const StateLayout& layout, ProgramOptions options = {});
  // Both take the elements of the whole array from `first` on, and pass over those that this rank
  // does not hold. Programs stay valid.
  void read(StateArray array, int64_t first, std::span<float> values);
  void write(StateArray array, int64_t first, std::span<const float> values);
  // The same three for a whole state in the host's memory. load() does not shard it.
  void load(const ModelSpec& spec, const ModelState& state, ProgramOptions options = {});
  void store(ModelState& state);
  void replace(const ModelState& state);
  // The gradient from the last finish(), for the parameters that this rank owns.
  virtual void store_gradient(std::vector<float>& gradient) = 0;

  const StateLayout& layout() const { return layout_; }

  // Refuses a grain that cannot fit in memory. A program must not outlive its device.
  virtual std::unique_ptr<Program> compile(Graph graph) = 0;

  // The plans of all programs compiled so far, each once, in the order of their first use.
  virtual std::span<const KernelPlan> plans() const { return {}; }

  // Clears the sums.
  virtual void begin(const StepConstants& constants) = 0;
  // Runs a micro-batch, whose grains may be freed on return. Outputs that are not deferred are
  // filled by then; otherwise the work may still be running. A rank without grains does not call
  // it.
  virtual void run(std::span<const GrainJob> jobs) = 0;
  // Sums over all ranks. Collective, and the one place where a step waits for the device.
  virtual StepSums finish() = 0;
  // Runs a grain whose outputs then replace these tensors of the state. It comes between finish()
  // and the step's last update(), and its program adds to no sum. Not collective.
  virtual void assign(const GrainJob& job, std::span<const Value> tensors) = 0;
  // Updates the parameters, the optimizer's slots and the running statistics from the finished
  // sums. Collective if the state is sharded, as is the next.
  virtual void update(const Update& update) = 0;
  // Exchanges the weights with their average; a second call restores both.
  virtual void swap_average() = 0;

  // Seconds for each instruction of the schedule, run alone. Invalidates the sums. Not collective.
  virtual std::vector<double> time_instructions(Program& program, const Grain& grain) = 0;
  // Runs a grain one instruction at a time, after begin(). Invalidates the sums. Not collective.
  virtual void trace(Program& program, const Grain& grain, const Tracer& tracer) = 0;

  // The next three serve the monitor, and change no state. If the state is sharded, every rank must
  // call the first two.

  // Call before a step whose change to the parameters is to be measured.
  virtual void mark_parameters() = 0;
  // Call once after that step, before the next begin(), with a request for each parameter. The step
  // may have skipped its update, or followed it with write(). Waits for the device. Without
  // requests, it only gives this rank's part to the others.
  virtual std::vector<ParameterStatistics> measure_parameters(
      std::span<const StatisticsRequest> requests) = 0;
  // For each parameter, the sum of squares of its gradient from the last finish().
  virtual const std::vector<double>& gradient_squares() const = 0;

 protected:
  // Sets the device up for layout().
  virtual void make_room(const ModelSpec& spec, ProgramOptions options) = 0;
  // `offset` counts the floats that this rank holds of the array.
  virtual void copy_out(StateArray array, int64_t offset, std::span<float> values) = 0;
  virtual void copy_in(StateArray array, int64_t offset, std::span<const float> values) = 0;

 private:
  StateLayout layout_;
};

}  // namespace lockstep
