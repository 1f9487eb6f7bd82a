// The CPU back end: each worker thread runs whole grains with single-threaded kernels.

#include <algorithm>
#include <cstring>
#include <optional>

#include "backend/cpu/accumulator.hpp"
#include "backend/cpu/exchange.hpp"
#include "backend/cpu/passes.hpp"
#include "backend/cpu/program.hpp"
#include "backend/cpu/vectorise.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/backend/cpu/node_memory.hpp"
#include "lockstep/backend/sums.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/stopwatch.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::cpu {
namespace {

// A run of parameters that one worker updates.
struct Stretch {
  Range piece;
  bool decays;
};

template <class Rule>
void update_weights(Rule rule, float scale, float decay, const float* __restrict gradient,
                    float* __restrict weights, float* __restrict first, float* __restrict second,
                    Range piece) {
  for (int64_t i = piece.first; i < piece.first + piece.count; ++i) {
    float unused = 0;
    rule(weights[i], gradient[i] * scale, decay, Rule::slots > 0 ? first[i] : unused,
         Rule::slots > 1 ? second[i] : unused);
  }
}

AlignedArray<float> aligned_copy(const std::vector<float>& values) {
  AlignedArray<float> copy(std::ssize(values));
  std::copy(values.begin(), values.end(), copy.data());
  return copy;
}

class CpuDevice : public Device {
 public:
  CpuDevice(World& world, int threads) : world_(world), workers_(threads), memory_(threads) {
    info_ = {"cpu", "cpu, " + counted(threads, "thread"), KernelLibrary::fingerprint()};
  }

  const DeviceInfo& info() const override { return info_; }

  void load(const ModelSpec& spec, const ModelState& state) override {
    parameters_ = aligned_copy(state.parameters);
    buffers_ = aligned_copy(state.buffers);
    slot_count_ = state.slots.size();
    for (size_t slot = 0; slot < slot_count_; ++slot) {
      slots_[slot] = aligned_copy(state.slots[slot]);
    }
    spec_ = spec;
    stretches_.clear();
    for (const TensorSpec& tensor : spec.parameters) {
      for (int64_t done = 0; done < tensor.size(); done += Accumulator::chunk_floats) {
        const int64_t count = std::min(Accumulator::chunk_floats, tensor.size() - done);
        stretches_.push_back({{tensor.offset + done, count}, tensor.decays});
      }
    }
    accumulator_.emplace(spec);
    exchange_.emplace(world_, *accumulator_, spec.parameter_floats);
    library_.emplace();
  }

  void store(ModelState& state) override {
    const auto copy = [](const AlignedArray<float>& from, std::vector<float>& to) {
      to.assign(from.data(), from.data() + from.size());
    };
    copy(parameters_, state.parameters);
    copy(buffers_, state.buffers);
    state.slots.resize(slot_count_);
    for (size_t slot = 0; slot < slot_count_; ++slot) {
      copy(slots_[slot], state.slots[slot]);
    }
  }

  void replace(const ModelState& state) override {
    std::ranges::copy(state.parameters, parameters_.data());
    std::ranges::copy(state.buffers, buffers_.data());
    for (size_t slot = 0; slot < slot_count_; ++slot) {
      std::ranges::copy(state.slots[slot], slots_[slot].data());
    }
    library_->state_replaced();
  }

  void store_gradient(std::vector<float>& gradient) override {
    gradient.assign(accumulator_->gradient(), accumulator_->gradient() + parameters_.size());
  }

  std::unique_ptr<Program> compile(Graph graph) override {
    Schedule schedule = lower(std::move(graph), passes);
    if (schedule.arena_bytes > node_.bytes) {
      refuse("one grain needs {} and {}; lower --grain", bytes_text(schedule.arena_bytes),
             node_.text());
    }
    return std::make_unique<CpuProgram>(std::move(schedule), spec_, *library_, workers_.count());
  }

  void begin(const StepConstants& constants) override {
    constants_ = constants;
    accumulator_->clear(constants, workers_);
    exchange_->begin(constants);
  }

  void run(std::span<const GrainJob> jobs) override {
    pack_weights();
    // In the step's last micro-batch, a bucket leaves once every grain has passed it.
    const bool overlaps = !jobs.empty() && jobs.front().ends_step && exchange_->is_due();
    std::function<void()> while_idle;
    if (overlaps) {
      exchange_->await_grains(jobs.size());
      while_idle = [&] { exchange_->advance_while_idle(); };
    }
    const auto run_grain = [&](int64_t index, int worker) {
      const GrainJob& job = jobs[index];
      const auto& program = static_cast<const CpuProgram&>(*job.program);
      const Frame frame = enter(program, *job.grain, worker);
      const bool is_main_thread = worker == 0;
      for (size_t at = 0; at < program.kernels().size(); ++at) {
        program.kernels()[at].run(frame);
        if (overlaps) {
          exchange_->note_progress(index, program.open_end_after(at));
        }
        if (overlaps && is_main_thread) {
          exchange_->advance_between_kernels();
        }
      }
      if (is_main_thread) {
        world_.heartbeat();
      }
      if (job.outputs != nullptr) {
        *job.outputs = copy_outputs(program.schedule(), frame);
      }
    };
    workers_.for_each(std::ssize(jobs), run_grain, while_idle);
  }

  StepSums finish() override {
    const double exchange_seconds = exchange_->finish();
    StepSums sums = accumulator_->reduce(world_, workers_);
    sums.communication_seconds += exchange_seconds;
    return sums;
  }

  void update(const Update& update) override {
    workers_.for_each(std::ssize(stretches_), [&](int64_t index, int /*worker*/) {
      const Stretch& stretch = stretches_[index];
      const auto apply = [&](auto rule) {
        vectorised([&] {
          update_weights(rule, update.gradient_scale, stretch.decays ? update.weight_decay : 0,
                         accumulator_->gradient(), parameters_.data(), slots_[0].data(),
                         slots_[1].data(), stretch.piece);
        });
      };
      const auto reaches = [&](const RuleRun& run) { return stretch.piece.first < run.end; };
      std::visit(apply, std::ranges::find_if(update.runs, reaches)->rule);
    });
    for (const RunningMoments& moments : spec_.moments) {
      for (int64_t channel = 0; channel < moments.channels; ++channel) {
        move_running_moments(moments, channel, accumulator_->totals(), buffers_.data());
      }
    }
    library_->parameters_changed();
  }

  std::vector<double> time_instructions(Program& program, const Grain& grain) override {
    pack_weights();
    std::vector<double> seconds;
    workers_.for_each(1, [&](int64_t /*index*/, int worker) {
      const auto& compiled = static_cast<const CpuProgram&>(program);
      const Frame frame = enter(compiled, grain, worker);
      Stopwatch stopwatch;
      for (const Kernel& kernel : compiled.kernels()) {
        kernel.run(frame);
        seconds.push_back(stopwatch.lap());
      }
    });
    return seconds;
  }

  void trace(Program& program, const Grain& grain, const Tracer& tracer) override {
    pack_weights();
    workers_.for_each(1, [&](int64_t /*index*/, int worker) {
      const auto& compiled = static_cast<const CpuProgram&>(program);
      const Frame frame = enter(compiled, grain, worker);
      const auto read = [&](const Operand& operand) {
        return to_floats(operand, frame.at<std::byte>(operand));
      };
      for (size_t at = 0; at < compiled.kernels().size(); ++at) {
        compiled.kernels()[at].run(frame);
        if (!tracer(compiled.schedule().instructions[at], read)) {
          return;
        }
      }
    });
  }

  SumCosts sum_costs() const { return {accumulator_->busy_seconds(), exchange_->costs()}; }

 private:
  void pack_weights() {
    library_->pack_weights(bytes_of(parameters_), bytes_of(buffers_), workers_);
  }

  static std::byte* bytes_of(const AlignedArray<float>& array) {
    return reinterpret_cast<std::byte*>(array.data());
  }

  // Copies the grain into the worker's arena. The arena is made on first use, by the worker itself:
  // so it lies in that core's part of the memory, and an idle worker has none.
  Frame enter(const CpuProgram& program, const Grain& grain, int worker) {
    AlignedArray<std::byte>& memory = memory_[worker];
    if (memory.size() < program.worker_bytes()) {
      memory = {};
      memory = AlignedArray<std::byte>(program.worker_bytes());
    }
    const Schedule& schedule = program.schedule();
    const Frame frame = {worker,
                         {memory.data(), bytes_of(parameters_), bytes_of(buffers_)},
                         memory.data() + schedule.arena_bytes,
                         &constants_,
                         grain.span,
                         &*accumulator_};
    for (size_t i = 0; i < schedule.inputs.size(); ++i) {
      const Operand& input = schedule.inputs[i];
      const Tensor& tensor = grain.inputs.at(i);
      if (tensor.shape != input.shape || tensor.dtype != input.dtype) {
        fail("input {} of a grain is {}, but its program takes {}", i, shape_text(tensor.shape),
             shape_text(input.shape));
      }
      std::memcpy(frame.at(input), tensor.bytes.data(), tensor.bytes.size());
    }
    return frame;
  }

  static std::vector<Tensor> copy_outputs(const Schedule& schedule, const Frame& frame) {
    std::vector<Tensor> outputs;
    for (const Operand& output : schedule.outputs) {
      const std::byte* bytes = frame.at<std::byte>(output);
      outputs.push_back({output.dtype, output.shape, {bytes, bytes + output.bytes()}});
    }
    return outputs;
  }

  World& world_;
  Workers workers_;
  std::vector<AlignedArray<std::byte>> memory_;  // by worker: the arena, then the scratch
  NodeMemory node_ = node_memory();
  DeviceInfo info_;
  StepConstants constants_;

  ModelSpec spec_;
  AlignedArray<float> parameters_;
  AlignedArray<float> buffers_;
  AlignedArray<float> slots_[2];
  size_t slot_count_ = 0;
  std::vector<Stretch> stretches_;
  std::optional<Accumulator> accumulator_;
  std::optional<Exchange> exchange_;
  std::optional<KernelLibrary> library_;
};

}  // namespace
}  // namespace lockstep::cpu

std::unique_ptr<lockstep::Device> lockstep::make_cpu_device(World& world, int threads) {
  return std::make_unique<cpu::CpuDevice>(world, threads);
}

lockstep::SumCosts lockstep::cpu_sum_costs(const Device& device) {
  return dynamic_cast<const cpu::CpuDevice&>(device).sum_costs();
}
