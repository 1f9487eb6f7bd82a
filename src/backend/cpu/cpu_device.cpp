// The CPU back end: each grain runs on a team of threads, which share out every kernel's outputs.

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "backend/cpu/accumulator.hpp"
#include "backend/cpu/packed_weights.hpp"
#include "backend/cpu/program.hpp"
#include "backend/cpu/simd.hpp"
#include "backend/cpu/state.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/backend/weight_mark.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/stopwatch.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::cpu {
namespace {

class CpuDevice : public Device {
 public:
  CpuDevice(World& world, int threads, int64_t min_piece_cost)
      : world_(world), workers_(threads), min_piece_cost_(min_piece_cost), memory_(threads) {
    const std::string vectors = fmt::format("vectors of {} lanes", simd_lanes());
    info_ = {"cpu", fmt::format("cpu, {}, {}", counted(threads, "thread"), vectors), "cpu"};
  }

  const DeviceInfo& info() const override { return info_; }

  void store_gradient(std::vector<float>& gradient) override {
    gradient.assign(accumulator_->gradient(), accumulator_->gradient() + layout().own().count);
  }

  std::unique_ptr<Program> compile(Graph graph) override {
    Schedule schedule = lower(std::move(graph), passes_for(options_));
    BucketPlan buckets = reducer_->plan(schedule);
    if (schedule.arena_bytes > node_.bytes) {
      refuse("one grain needs {} and {}; lower --grain", bytes_text(schedule.arena_bytes),
             node_.text());
    }
    return std::make_unique<CpuProgram>(std::move(schedule), std::move(buckets), packed_,
                                        workers_.count());
  }

  void begin(const StepConstants& constants) override {
    constants_ = constants;
    accumulator_->clear(constants);
    reducer_->begin(constants);
    exposed_seconds_ = 0;
  }

  void run(std::span<const GrainJob> jobs) override {
    pack_weights();
    if (reducer_->has_rounds()) {
      std::ranges::for_each(jobs, [&](const GrainJob& job) { run_round(job); });
      return;
    }
    // In the step's last micro-batch, a bucket is reduced as soon as every grain has completed it.
    const bool overlaps =
        world_.size() > 1 && constants_.sums_gradients && !jobs.empty() && jobs.front().ends_step;
    std::vector<std::atomic<size_t>> complete_buckets(overlaps ? jobs.size() : 0);  // by grain
    const std::function<void()> communicate = [&] {
      const size_t complete = *std::ranges::min_element(complete_buckets);
      // Once all are complete, no computation is left to overlap, and finish() takes over.
      if (complete < reducer_->bucket_count()) {
        reducer_->advance(complete);
      }
    };
    const std::vector<Team> teams =
        workers_.placement().teams(static_cast<int>(cpu_teams(workers_.count(), std::ssize(jobs))));
    last_team_size_ = teams.front().size;
    const auto run_grain = [&](int64_t index, int worker) {
      const auto team = std::ranges::find(teams, worker, &Team::leader);
      const int node_start = workers_.placement().first_worker_on_node_of(worker);
      const auto on_node = team - std::ranges::lower_bound(teams, node_start, {}, &Team::leader);
      const GrainJob& job = jobs[index];
      const auto& program = static_cast<const CpuProgram&>(*job.program);
      const Context ctx = load_grain(program, *job.grain, *team, memory_[node_start + on_node]);
      const bool is_main_thread = worker == 0;  // the only one that may call MPI
      for (size_t at = 0; at < program.kernels().size(); ++at) {
        program.kernels()[at].run(ctx);
        if (overlaps) {
          complete_buckets[index] = program.buckets().complete_after(at);
        }
        if (overlaps && is_main_thread) {
          const Stopwatch stopwatch;
          communicate();
          exposed_seconds_ += stopwatch.seconds();
        }
      }
      if (is_main_thread) {
        world_.heartbeat();
      }
      if (job.outputs != nullptr) {
        *job.outputs = copy_outputs(program.schedule(), ctx);
      }
    };
    workers_.lead(teams, std::ssize(jobs), run_grain, overlaps ? communicate : nullptr);
  }

  StepSums finish() override {
    const Stopwatch stopwatch;
    const int64_t sent_before = world_.ring_bytes_sent();
    reducer_->finish();
    bytes_after_backward_ += world_.ring_bytes_sent() - sent_before;
    exposed_seconds_ += stopwatch.seconds();
    StepSums sums = reducer_->results();
    sums.communication_seconds = exposed_seconds_;
    return sums;
  }

  void assign(const GrainJob& job, std::span<const Value> tensors) override {
    copy_marked_weights();
    const auto& program = static_cast<const CpuProgram&>(*job.program);
    const Context ctx = load_lone_grain(program, *job.grain, workers_.count());
    for (const Kernel& kernel : program.kernels()) {
      kernel.run(ctx);
    }
    for (size_t i = 0; i < tensors.size(); ++i) {
      std::copy_n(ctx.at(program.schedule().outputs.at(i)), tensors[i].size(), ctx.at(tensors[i]));
      packed_.invalidate(tensors[i].region);
    }
  }

  void update(const Update& update) override {
    copy_marked_weights();
    state_->update(update, accumulator_->gradient(), accumulator_->totals());
    if (update.ends_step) {
      packed_.invalidate(Region::parameters);
    }
  }

  void swap_average() override {
    state_->swap_average();
    packed_.invalidate(Region::parameters);
  }

  void mark_parameters() override { mark_.set(); }

  std::vector<ParameterStatistics> measure_parameters(
      std::span<const StatisticsRequest> requests) override {
    const bool was_updated = mark_.clear();
    std::vector<ParameterStatistics> statistics =
        state_->changes_from(was_updated ? accumulator_->lend_quanta() : state_->own_parameters());
    AlignedArray<float> scratch;
    for (size_t i = 0; i < requests.size(); ++i) {
      const TensorSpec& tensor = spec_.parameters[i];
      if (scratch.size() < tensor.size()) {
        scratch = AlignedArray<float>(tensor.size());
      }
      const std::span weights(state_->data(StateArray::parameters) + tensor.offset, tensor.size());
      statistics[i].gradient_squares = gradient_squares()[i];
      describe_values(statistics[i], weights, requests[i], scratch.span());
    }
    return statistics;
  }

  const std::vector<double>& gradient_squares() const override {
    return reducer_->gradient_squares();
  }

  std::vector<double> time_instructions(Program& program, const Grain& grain) override {
    const auto& compiled = static_cast<const CpuProgram&>(program);
    const Context ctx = load_lone_grain(compiled, grain, last_team_size_);
    std::vector<double> seconds;
    Stopwatch stopwatch;
    for (const Kernel& kernel : compiled.kernels()) {
      kernel.run(ctx);
      seconds.push_back(stopwatch.lap());
    }
    return seconds;
  }

  void trace(Program& program, const Grain& grain, const Tracer& tracer) override {
    const auto& compiled = static_cast<const CpuProgram&>(program);
    const Context ctx = load_lone_grain(compiled, grain, workers_.count());
    const auto read = [&](const Operand& operand) {
      return to_floats(operand, ctx.at<std::byte>(operand));
    };
    for (size_t at = 0; at < compiled.kernels().size(); ++at) {
      compiled.kernels()[at].run(ctx);
      if (!tracer(compiled.schedule().instructions[at], read)) {
        return;
      }
    }
  }

  SumCosts sum_costs() const {
    return {accumulator_->busy_seconds(), {reducer_->seconds_in_flight(), bytes_after_backward_}};
  }

 private:
  void make_room(const ModelSpec& spec, ProgramOptions options) override {
    spec_ = spec;
    options_ = options;
    state_.emplace(spec_, layout(), world_, workers_);
    accumulator_.emplace(spec_, layout(), world_, workers_);
    reducer_.emplace(spec_, layout(), world_, *accumulator_);
    packed_ = PackedWeights(!options.recomputes);
    mark_.clear();
    bytes_after_backward_ = 0;
  }

  void copy_out(StateArray array, int64_t offset, std::span<float> values) override {
    std::copy_n(state_->data(array) + offset, values.size(), values.begin());
  }

  void copy_in(StateArray array, int64_t offset, std::span<const float> values) override {
    std::ranges::copy(values, state_->data(array) + offset);
    packed_.invalidate(array == StateArray::buffers ? Region::buffers : Region::parameters);
  }

  void pack_weights() {
    packed_.pack(state_->start_of(Region::parameters), state_->start_of(Region::buffers), workers_);
  }

  void copy_marked_weights() {
    if (mark_.needs_copy()) {
      std::copy_n(state_->own_parameters(), layout().own().count, accumulator_->lend_quanta());
    }
  }

  // One grain on all threads. Its buckets leave while it goes on, from windows in its arena.
  void run_round(const GrainJob& job) {
    const auto& program = static_cast<const CpuProgram&>(*job.program);
    const BucketPlan& buckets = program.buckets();
    const Context ctx = load_lone_grain(program, *job.grain, last_team_size_ = workers_.count());
    reducer_->begin_round(buckets, memory_[0].data());
    const auto communicate = [&](size_t complete, size_t needed) {
      const Stopwatch stopwatch;
      reducer_->advance(complete);
      reducer_->drain(needed);
      exposed_seconds_ += stopwatch.seconds();
    };
    for (size_t at = 0; at < program.kernels().size(); ++at) {
      for (const BucketPlan::Window& window : buckets.opening_at(at)) {
        ctx.share(window.bytes / alignment_bytes, alignment_bytes / sizeof(float),
                  [&](Piece piece) {
                    std::memset(memory_[0].data() + window.offset + piece.first * alignment_bytes,
                                0, piece.count() * alignment_bytes);
                  });
      }
      program.kernels()[at].run(ctx);
      const size_t complete = buckets.complete_after(at);
      communicate(complete, std::max<size_t>(complete, 1) - 1);
    }
    communicate(0, reducer_->bucket_count());
    world_.heartbeat();
    if (job.outputs != nullptr) {
      *job.outputs = copy_outputs(program.schedule(), ctx);
    }
  }

  Context load_lone_grain(const CpuProgram& program, const Grain& grain, int threads) {
    pack_weights();
    const Context ctx = load_grain(program, grain, {0, threads}, memory_[0]);
    accumulator_->use_windows(program.buckets(), memory_[0].data());
    return ctx;
  }

  // Copies the grain into the team's arena. Only the team touches that memory, so it lies on the
  // team's NUMA node.
  Context load_grain(const CpuProgram& program, const Grain& grain, Team team,
                     AlignedArray<std::byte>& memory) {
    const int64_t bytes = program.grain_bytes() + team.size * program.thread_bytes();
    if (memory.size() < bytes) {
      memory = {};
      memory = AlignedArray<std::byte>(bytes);
    }
    const Schedule& schedule = program.schedule();
    const Context ctx = {&workers_,
                         team,
                         min_piece_cost_,
                         {memory.data(), state_->start_of(Region::parameters),
                          state_->start_of(Region::buffers), state_->start_of(Region::directions)},
                         memory.data() + schedule.arena_bytes,
                         memory.data() + program.grain_bytes(),
                         program.thread_bytes(),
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
      std::memcpy(ctx.at(input), tensor.bytes.data(), tensor.bytes.size());
    }
    return ctx;
  }

  static std::vector<Tensor> copy_outputs(const Schedule& schedule, const Context& ctx) {
    std::vector<Tensor> outputs;
    for (const Operand& output : schedule.outputs) {
      const std::byte* bytes = ctx.at<std::byte>(output);
      outputs.push_back({output.dtype, output.shape, {bytes, bytes + output.bytes()}});
    }
    return outputs;
  }

  World& world_;
  Workers workers_;
  int64_t min_piece_cost_;
  // By team, counted from the first worker of its node, so that no other split moves one elsewhere.
  std::vector<AlignedArray<std::byte>> memory_;
  int last_team_size_ = 1;  // a profile is taken as the steps before it ran
  NodeMemory node_ = node_memory();
  DeviceInfo info_;
  StepConstants constants_;

  ModelSpec spec_;
  ProgramOptions options_;
  std::optional<ResidentState> state_;
  WeightMark mark_;
  std::optional<Accumulator> accumulator_;
  std::optional<Reducer> reducer_;
  PackedWeights packed_;
  double exposed_seconds_ = 0;  // this step's communication, where it held up the main thread
  int64_t bytes_after_backward_ = 0;
};

}  // namespace
}  // namespace lockstep::cpu

std::unique_ptr<lockstep::Device> lockstep::make_cpu_device(World& world, int threads,
                                                            int64_t min_piece_cost) {
  return std::make_unique<cpu::CpuDevice>(world, threads, min_piece_cost);
}

lockstep::SumCosts lockstep::cpu_sum_costs(const Device& device) {
  return dynamic_cast<const cpu::CpuDevice&>(device).sum_costs();
}
