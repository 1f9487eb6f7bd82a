#pragma once

#include <map>
#include <utility>
#include <vector>

#include "backend/cuda/workers.hpp"
#include "backend/reducer.hpp"
#include "lockstep/compiler/schedule.hpp"

namespace lockstep::cuda {

// A tensor whose bytes will arrive in pinned memory.
struct StagedOutput {
  Tensor* tensor;
  const std::byte* bytes;
};

std::byte* arena_of(const Worker& worker);

// A schedule as CUDA graphs: one segment for each bucket, ending where that bucket is complete, so
// that it can be reduced while the rest of the backward pass runs. A worker's memory holds the
// grain's constants, the arena, then the scratch.
class CudaProgram : public Program {
 public:
  CudaProgram(Schedule schedule, const Reducer& reducer, SharedArrays shared, Workers& workers,
              CudnnPlanner& planner, const CudaOptions& options);
  ~CudaProgram() override;

  const Schedule& schedule() const override { return schedule_; }
  int64_t default_grains_in_flight() const override {
    return buckets_.windows.empty() ? int64_t(workers_.limit()) : 1;
  }
  std::vector<KernelPlan> plans(size_t instruction) const override { return plans_[instruction]; }

  const BucketPlan& buckets() const { return buckets_; }

  // A grain calls these in order; each only enqueues work on the worker's stream. If there was no
  // room for graphs, replay() launches the same kernels one by one.
  void capture_once(const Worker& worker, StatsScope stats);
  void send_inputs(const Worker& worker, const StepConstants& step, const Grain& grain,
                   Staging& staging) const;
  void replay(const Worker& worker, StatsScope stats) const;
  void replay_segment(size_t bucket, const Worker& worker,
                      StatsScope stats) const;  // a part of that
  void fetch_outputs(const Worker& worker, Staging& staging, std::vector<Tensor>& outputs,
                     std::vector<StagedOutput>& staged) const;

  // Copies the outputs over these parameters or buffers.
  void assign_outputs(const Worker& worker, std::span<const Value> tensors) const;

  // Runs one instruction, outside any graph.
  void enqueue(size_t instruction, const Worker& worker, StatsScope stats) const;
  // Waits for the worker. The elements come in memory order.
  std::vector<float> read(const Operand& operand, const Worker& worker) const;

 private:
  void enqueue_segment(size_t bucket, const Worker& worker, StatsScope stats) const;
  void forget_graphs();

  Schedule schedule_;
  BucketPlan buckets_;
  SharedArrays shared_;
  Workers& workers_;
  CudaOptions options_;
  std::vector<Kernel> kernels_;
  std::vector<std::vector<KernelPlan>> plans_;  // by instruction
  std::vector<size_t> segment_edges_;  // segment i is the instructions between edges i and i + 1
  // Null for an empty segment. The graphs for StatsScope::off launch nothing for ActivationStats.
  std::map<std::pair<const Worker*, StatsScope>, std::vector<CapturedGraph>> graphs_;
  int64_t generation_ = 0;
};

// The GPU's graph passes, for lower(); see passes.cpp.
std::vector<Pass> passes_for(const FastPaths& paths, ProgramOptions options = {});

}  // namespace lockstep::cuda
