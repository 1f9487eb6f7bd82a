#pragma once

#include <map>
#include <utility>
#include <vector>

#include "backend/cuda/workers.hpp"
#include "lockstep/comm/world.hpp"

namespace lockstep::cuda {

// A tensor whose bytes will arrive in pinned memory.
struct StagedOutput {
  Tensor* tensor;
  const std::byte* bytes;
};

// A schedule as CUDA graphs. It is cut into one stretch for each bucket, ending where that bucket's
// gradients are complete, so that the bucket can travel while the rest of the backward pass runs.
// On a worker its memory is the grain's constants, the arena, then the scratch.
class CudaProgram : public Program {
 public:
  CudaProgram(Schedule schedule, const ModelSpec& spec, const std::vector<Range>& buckets,
              SharedArrays shared, Workers& workers, bool tf32);
  ~CudaProgram() override;

  const Schedule& schedule() const override { return schedule_; }
  int64_t default_grains_in_flight() const override;

  // Each of these only puts work on the worker's stream. One grain takes them in this order.
  // Where there was no room for graphs, replay() launches the same calls one by one.
  void capture_once(const Worker& worker, StatsScope stats);
  void send_inputs(const Worker& worker, const StepConstants& step, const Grain& grain,
                   Staging& staging) const;
  void replay(const Worker& worker, StatsScope stats) const;
  void fetch_outputs(const Worker& worker, Staging& staging, std::vector<Tensor>& outputs,
                     std::vector<StagedOutput>& staged) const;

  // Runs one instruction, outside any graph.
  void enqueue(size_t instruction, const Worker& worker, StatsScope stats) const;
  // Waits for the worker. The elements come in memory order.
  std::vector<float> read(const Operand& operand, const Worker& worker) const;

 private:
  void enqueue_stretch(size_t bucket, const Worker& worker, StatsScope stats) const;
  void forget_graphs();

  Schedule schedule_;
  SharedArrays shared_;
  Workers& workers_;
  bool tf32_;
  std::vector<Task> tasks_;
  std::vector<size_t> stretch_edges_;
  // Null for an empty stretch. The graphs for StatsScope::off hold no launch of a tap.
  std::map<std::pair<const Worker*, StatsScope>, std::vector<CapturedGraph>> graphs_;
  int64_t generation_ = 0;
};

}  // namespace lockstep::cuda
