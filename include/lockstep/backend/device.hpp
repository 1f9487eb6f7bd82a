#pragma once

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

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
};

// A graph compiled for one device. It runs one grain on one worker, and allocates nothing.
class Program {
 public:
  virtual ~Program() = default;
  virtual const Schedule& schedule() const = 0;
  // How many grains a rank should hold at once, where the user does not say. At least 1.
  virtual int64_t default_grains_in_flight() const = 0;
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

  // Copies a model in. Programs of an earlier one must have been destroyed. Not collective.
  virtual void load(const ModelSpec& spec, const ModelState& state) = 0;
  // Copies the state out, resizing `state` only where its sizes differ. Not collective.
  virtual void store(ModelState& state) = 0;
  // Copies in another state of the loaded model. Its programs stay valid. Not collective.
  virtual void replace(const ModelState& state) = 0;
  // The gradient from the last finish(), laid out as the parameters. Not collective.
  virtual void store_gradient(std::vector<float>& gradient) = 0;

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
  // sums.
  virtual void update(const Update& update) = 0;
  // Exchanges the weights with their average; a second call restores both. Not collective.
  virtual void swap_average() = 0;

  // Seconds for each instruction of the schedule, run alone. Invalidates the sums. Not collective.
  virtual std::vector<double> time_instructions(Program& program, const Grain& grain) = 0;
  // Runs a grain one instruction at a time, after begin(). Invalidates the sums. Not collective.
  virtual void trace(Program& program, const Grain& grain, const Tracer& tracer) = 0;

  // The next three serve the monitor. They change no state, and are not collective.

  // Call before a step whose change to the parameters is to be measured.
  virtual void mark_parameters() = 0;
  // Call once after that step, before the next begin(), with a request for each parameter. The step
  // may have skipped its update, or followed it with replace(). Waits for the device.
  virtual std::vector<ParameterStatistics> measure_parameters(
      std::span<const StatisticsRequest> requests) = 0;
  // For each parameter, the sum of squares of its gradient from the last finish(). Waits too.
  virtual std::vector<double> gradient_squares() = 0;
};

}  // namespace lockstep
