#include "backend/cuda/program.hpp"

#include <algorithm>
#include <cstring>

#include "backend/cuda/halves.hpp"
#include "backend/cuda/state.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::cuda {
namespace {

constexpr int64_t constants_bytes = round_up(sizeof(GrainConstants), alignment_bytes);

std::byte* arena_of(const Worker& worker) {
  return worker.memory.as() + constants_bytes;
}

// Stretch i lies between edges i and i + 1. It ends after the last instruction that adds to its
// bucket or to an earlier one.
std::vector<size_t> find_stretch_edges(const Schedule& schedule, const ModelSpec& spec,
                                       const std::vector<Range>& buckets) {
  std::vector<size_t> edges(buckets.size() + 1);
  for (size_t at = 0; at < schedule.instructions.size(); ++at) {
    for (const int index : accumulated_parameters(schedule.instructions[at])) {
      const TensorSpec& parameter = spec.parameters.at(index);
      for (size_t bucket = 0; bucket < buckets.size(); ++bucket) {
        if (parameter.offset + parameter.size() > buckets[bucket].first) {
          edges[bucket + 1] = at + 1;
        }
      }
    }
  }
  edges.back() = schedule.instructions.size();
  return edges;
}

}  // namespace

CudaProgram::CudaProgram(Schedule schedule, const ModelSpec& spec,
                         const std::vector<Range>& buckets, SharedArrays shared, Workers& workers,
                         bool tf32)
    : schedule_(std::move(schedule)),
      shared_(shared),
      workers_(workers),
      tf32_(tf32),
      stretch_edges_(find_stretch_edges(schedule_, spec, buckets)) {
  int64_t bytes = schedule_.arena_bytes;
  for (const Instruction& instruction : schedule_.instructions) {
    for (const Operand& input : instruction.inputs) {
      shared.state->keep_copy_for(input);
    }
    Preparation at = {instruction, *shared.state, workers.all().front().cudnn, tf32,
                      schedule_.arena_bytes};
    const auto make = [&]<class OpType>(const OpType& op) -> Task {
      if constexpr (IsAlias<OpType>) {
        fail("assign_strides left the {} of layer {}", op.name, instruction.layer);
      } else {
        return prepare(op, at);
      }
    };
    tasks_.push_back(std::visit(make, instruction.op));
    bytes = std::max(bytes, at.end_of_scratch);
  }
  const Shape samples = schedule_.inputs.empty() ? Shape{} : schedule_.inputs[0].shape;
  workers.make_room(constants_bytes + bytes, fmt::format("a grain of {}", shape_text(samples)));
}

// Queued work may still read the tasks' memory.
CudaProgram::~CudaProgram() {
  tidy_up([&] { workers_.wait_for_all(); });
  forget_graphs();
}

void CudaProgram::forget_graphs() {
  workers_.return_graph_room(std::ssize(graphs_) * std::ssize(tasks_));
  graphs_.clear();
}

int64_t CudaProgram::default_grains_in_flight() const {
  return static_cast<int64_t>(workers_.limit());
}

void CudaProgram::enqueue(size_t instruction, const Worker& worker, StatsScope stats) const {
  const Call call = {.instruction = schedule_.instructions[instruction],
                     .shared = shared_,
                     .grain = worker.memory.as<GrainConstants>(),
                     .stats = stats,
                     .tf32 = tf32_,
                     .arena = arena_of(worker),
                     .stream = worker.stream,
                     .cublas = worker.cublas,
                     .cudnn = worker.cudnn};
  try {
    tasks_[instruction].enqueue(call);
  } catch (const Error& error) {
    throw Error(error.code(), fmt::format("{} in layer {}: {}", op_name(call.instruction.op),
                                          call.instruction.layer, error.what()));
  }
}

void CudaProgram::enqueue_stretch(size_t bucket, const Worker& worker, StatsScope stats) const {
  for (size_t at = stretch_edges_[bucket]; at < stretch_edges_[bucket + 1]; ++at) {
    enqueue(at, worker, stats);
  }
}

std::vector<float> CudaProgram::read(const Operand& operand, const Worker& worker) const {
  const Floats source = locate(operand, arena_of(worker), shared_);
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
  if (graphs_.contains({&worker, stats}) || !workers_.take_graph_room(std::ssize(tasks_))) {
    return;
  }
  const ProfiledRange range("capture");
  // On first meeting a problem the libraries may load code and allocate, which a capture forbids.
  // So each call runs once beforehand, on whatever the arena holds.
  for (size_t at = 0; at < tasks_.size(); ++at) {
    if (tasks_[at].calls_library) {
      enqueue(at, worker, stats);
    }
  }
  std::vector<CapturedGraph> graphs;
  for (size_t bucket = 0; bucket + 1 < stretch_edges_.size(); ++bucket) {
    const auto stretch = [&] { enqueue_stretch(bucket, worker, stats); };
    const bool is_empty = stretch_edges_[bucket] == stretch_edges_[bucket + 1];
    graphs.push_back(is_empty ? CapturedGraph() : worker.stream.capture(stretch));
  }
  graphs_[{&worker, stats}] = std::move(graphs);
}

void CudaProgram::send_inputs(const Worker& worker, const StepConstants& step, const Grain& grain,
                              Staging& staging) const {
  const auto send = [&](void* device, const void* host, int64_t bytes) {
    worker.stream.upload(device, std::memcpy(staging.take(bytes), host, bytes), bytes);
  };
  const GrainConstants constants = {step, grain.span.position};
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
  const auto captured = graphs_.find({&worker, stats});
  for (size_t bucket = 0; bucket + 1 < stretch_edges_.size(); ++bucket) {
    if (captured == graphs_.end()) {
      enqueue_stretch(bucket, worker, stats);
    } else if (const CapturedGraph& graph = captured->second[bucket]; graph.get() != nullptr) {
      worker.stream.replay(graph);
    }
    worker.stream.record(worker.finished[bucket]);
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
