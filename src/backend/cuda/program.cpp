#include "backend/cuda/program.hpp"

#include <algorithm>
#include <cstring>
#include <set>
#include <tuple>

#include "backend/cuda/copies.hpp"
#include "backend/cuda/halves.hpp"
#include "backend/cuda/state.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::cuda {
namespace {

constexpr int64_t constants_bytes = round_up(sizeof(GrainConstants), alignment_bytes);

}  // namespace

std::byte* arena_of(const Worker& worker) {
  return worker.memory.as() + constants_bytes;
}

CudaProgram::CudaProgram(Schedule schedule, const Reducer& reducer, SharedArrays shared,
                         Workers& workers, CudnnPlanner& planner, const CudaOptions& options)
    : schedule_(std::move(schedule)),
      buckets_(reducer.plan(schedule_)),
      shared_(shared),
      workers_(workers),
      options_(options),
      segment_edges_(buckets_.ends) {
  shared_.window_origins = buckets_.window_origins;
  segment_edges_.back() = schedule_.instructions.size();
  segment_edges_.insert(segment_edges_.begin(), 0);
  shared.state->require_room_for_copies(schedule_);
  int64_t bytes = schedule_.arena_bytes;
  for (const Instruction& instruction : schedule_.instructions) {
    for (const Operand& input : instruction.inputs) {
      shared.state->keep_copy_for(input);
    }
    Setup setup = {.instruction = instruction,
                   .state = *shared.state,
                   .planner = planner,
                   .cudnn = workers.all().front().cudnn,
                   .cublas = workers.cublas(),
                   .tf32 = options.tf32,
                   .paths = options.paths,
                   .end_of_scratch = schedule_.arena_bytes};
    const auto make = [&]<class OpType>(const OpType& op) -> Kernel {
      if constexpr (IsAlias<OpType>) {
        fail("assign_strides left the {} of layer {}", op.name, instruction.layer);
      } else {
        return make_kernel(op, setup);
      }
    };
    kernels_.push_back(std::visit(make, instruction.op));
    plans_.push_back(std::move(setup.plans));
    bytes = std::max(bytes, setup.end_of_scratch);
  }
  const Shape samples = schedule_.inputs.empty() ? Shape{} : schedule_.inputs[0].shape;
  workers.make_room(constants_bytes + bytes, fmt::format("a grain of {}", shape_text(samples)));
}

// Queued work may still read the kernels' memory.
CudaProgram::~CudaProgram() {
  run_in_destructor([&] { workers_.wait_for_all(); });
  forget_graphs();
}

void CudaProgram::forget_graphs() {
  workers_.return_graph_room(std::ssize(graphs_) * std::ssize(kernels_));
  graphs_.clear();
}

void CudaProgram::enqueue(size_t instruction, const Worker& worker, StatsScope stats) const {
  const Context ctx = {.instruction = schedule_.instructions[instruction],
                       .shared = shared_,
                       .grain = worker.memory.as<GrainConstants>(),
                       .stats = stats,
                       .arena = arena_of(worker),
                       .stream = worker.stream,
                       .cublas_workspace = worker.cublas_workspace.as(),
                       .cudnn = worker.cudnn};
  for (const BucketPlan::Window& window : buckets_.opening_at(instruction)) {
    worker.stream.clear(arena_of(worker) + window.offset, window.bytes);
  }
  try {
    kernels_[instruction].enqueue(ctx);
  } catch (const Error& error) {
    throw Error(error.code(), fmt::format("{} in layer {}: {}", op_name(ctx.instruction.op),
                                          ctx.instruction.layer, error.what()));
  }
}

void CudaProgram::enqueue_segment(size_t bucket, const Worker& worker, StatsScope stats) const {
  for (size_t at = segment_edges_[bucket]; at < segment_edges_[bucket + 1]; ++at) {
    enqueue(at, worker, stats);
  }
}

std::vector<float> CudaProgram::read(const Operand& operand, const Worker& worker) const {
  const AnyArray source = locate(operand, arena_of(worker), shared_);
  const Memory host = Memory::pinned(source.bytes);
  worker.stream.download(host.as(), source.data, source.bytes);
  workers_.wait_for_all();
  if (!is_half(operand.dtype)) {
    return to_floats(operand, host.as());
  }
  std::vector<float> widened(source.bytes / sizeof(uint16_t));
  for (size_t i = 0; i < widened.size(); ++i) {
    widened[i] = from_bits(operand.dtype, host.as<uint16_t>()[i]);
  }
  return to_floats({operand.shape, DType::f32, operand.strides, operand.first},
                   reinterpret_cast<const std::byte*>(widened.data()));
}

void CudaProgram::capture_once(const Worker& worker, StatsScope stats) {
  if (std::exchange(generation_, workers_.generation()) != workers_.generation()) {
    forget_graphs();
  }
  if (!options_.paths.graphs || graphs_.contains({&worker, stats}) ||
      !workers_.take_graph_room(std::ssize(kernels_))) {
    return;
  }
  const ProfiledRange range("capture");
  // At their first call with new shapes, cuBLAS and cuDNN may load code and allocate, which a
  // capture forbids. So each library call runs once beforehand, on whatever the arena holds.
  for (size_t at = 0; at < kernels_.size(); ++at) {
    if (kernels_[at].calls_library) {
      enqueue(at, worker, stats);
    }
  }
  std::vector<CapturedGraph> graphs;
  for (size_t bucket = 0; bucket + 1 < segment_edges_.size(); ++bucket) {
    const auto segment = [&] { enqueue_segment(bucket, worker, stats); };
    const bool is_empty = segment_edges_[bucket] == segment_edges_[bucket + 1];
    graphs.push_back(is_empty ? CapturedGraph() : worker.stream.capture(segment));
  }
  graphs_[{&worker, stats}] = std::move(graphs);
}

void CudaProgram::send_inputs(const Worker& worker, const StepConstants& step, const Grain& grain,
                              Staging& staging) const {
  const auto send = [&](void* device, const void* host, int64_t bytes) {
    worker.stream.upload(device, std::memcpy(staging.take(bytes), host, bytes), bytes);
  };
  GrainConstants constants = {step.step, step.loss_seed, grain.span.position};
  std::ranges::copy(step.batch_values, constants.batch_values);
  send(worker.memory.as(), &constants, sizeof constants);
  for (size_t i = 0; i < schedule_.inputs.size(); ++i) {
    const Operand& input = schedule_.inputs[i];
    if (grain.inputs.at(i).shape != input.shape || grain.inputs[i].dtype != input.dtype) {
      fail("input {} of a grain is not the {} that its program takes", i, shape_text(input.shape));
    }
    send(arena_of(worker) + input.offset, grain.inputs[i].bytes.data(), input.bytes());
  }
}

void CudaProgram::replay(const Worker& worker, StatsScope stats) const {
  for (size_t bucket = 0; bucket + 1 < segment_edges_.size(); ++bucket) {
    replay_segment(bucket, worker, stats);
  }
}

void CudaProgram::replay_segment(size_t bucket, const Worker& worker, StatsScope stats) const {
  if (const auto captured = graphs_.find({&worker, stats}); captured == graphs_.end()) {
    enqueue_segment(bucket, worker, stats);
  } else if (const CapturedGraph& graph = captured->second[bucket]; graph.get() != nullptr) {
    worker.stream.replay(graph);
  }
  worker.stream.record(worker.finished[bucket]);
}

void CudaProgram::assign_outputs(const Worker& worker, std::span<const Value> tensors) const {
  for (size_t i = 0; i < tensors.size(); ++i) {
    reformat(worker.stream, {tensors[i].size()}, MemoryFormat::row_major,
             locate(schedule_.outputs.at(i), arena_of(worker), shared_), MemoryFormat::row_major,
             shared_.state->locate(tensors[i]));
  }
}

void CudaProgram::fetch_outputs(const Worker& worker, Staging& staging,
                                std::vector<Tensor>& outputs,
                                std::vector<StagedOutput>& staged) const {
  outputs.resize(schedule_.outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Operand& output = schedule_.outputs[i];
    outputs[i] = Tensor::zeros(output.dtype, output.shape);
    std::byte* host = staging.take(output.bytes());
    worker.stream.download(host, locate(output, arena_of(worker), shared_).data, output.bytes());
    staged.push_back({&outputs[i], host});
  }
}

}  // namespace lockstep::cuda

std::optional<lockstep::Footprint> lockstep::cuda_footprint(Graph graph, const ModelSpec& spec,
                                                            Sharding sharding,
                                                            ProgramOptions options,
                                                            const FastPaths& paths) {
  Schedule schedule = lower(std::move(graph), cuda::passes_for(paths, options));
  plan_buckets(spec, sharding, buckets_of(spec, sharding, 1), schedule);
  Footprint footprint = {.grain_bytes = schedule.arena_bytes + cuda::cublas_workspace_bytes};
  std::set<std::tuple<Region, int64_t, DType, int64_t>> copies;
  for (const Instruction& instruction : schedule.instructions) {
    for (const Operand& x : instruction.inputs) {
      if (x.is_weight_copy && copies.emplace(x.region, x.offset, x.dtype, x.bytes()).second) {
        footprint.copy_bytes += x.bytes();
      }
    }
  }
  for (const Operand& input : schedule.inputs) {
    footprint.input_bytes += input.bytes();
  }
  return footprint;
}
