#pragma once

#include <deque>
#include <vector>

#include "backend/cuda/cublas_plan.hpp"
#include "backend/cuda/kernel.hpp"
#include "backend/cuda/runtime.hpp"

namespace lockstep::cuda {

// A stream, with all that a grain needs to run on it beside other grains.
struct Worker {
  Worker();

  Stream stream{Stream::Priority::normal};
  Memory cublas_workspace;
  Memory memory;                // laid out by whichever program runs
  std::vector<Event> finished;  // for each bucket: the latest grain has completed it
  // Destroyed first: that waits for the GPU, so no memory goes while in use.
  Owned<cudnnContext*> cudnn;
};

// The workers of one GPU. All programs share their memory, which has the size of the largest.
class Workers {
 public:
  Workers(int ranks_on_gpu, Wait wait);

  // Waits for the workers and frees their memory.
  void reset();
  // Gives each worker at least `bytes`. Refuses, naming `grain`, if not even one worker fits.
  void make_room(int64_t bytes, const std::string& grain);

  // How many workers fit in memory.
  size_t limit() const { return limit_; }
  // Changes whenever the workers' memory moves, which invalidates all captured graphs.
  int64_t generation() const { return generation_; }

  // The driver keeps graphs in GPU memory, and sentences of many lengths would need ever more.
  // Returns false if there is no room for graphs of so many more instructions.
  bool take_graph_room(int64_t instructions);
  void return_graph_room(int64_t instructions) { graph_room_ += instructions; }

  // Creates the worker and allocates its memory on first use.
  Worker& take(size_t index, size_t buckets);
  // The workers created so far; at least one.
  const std::deque<Worker>& all() const { return workers_; }
  void wait_for_all() const;

  // All workers run the same plans.
  CublasPlanner& cublas() { return cublas_; }

 private:
  int ranks_on_gpu_;
  Wait wait_;
  std::deque<Worker> workers_;
  CublasPlanner cublas_;
  int64_t bytes_each_ = 0;
  size_t limit_ = 1;
  int64_t generation_ = 0;
  int64_t graph_room_;  // in instructions
};

// Pinned memory for a step's inputs and outputs, so that no copy makes the host wait.
class Staging {
 public:
  std::byte* take(int64_t bytes);
  // Call once every copy has finished. The memory is kept for the next step.
  void reuse();
  // Whether the limit on pinned memory is reached. The step must then wait, and call reuse().
  bool full() const;

 private:
  std::vector<Memory> blocks_;
  size_t block_ = 0;
  int64_t used_in_block_ = 0;
  int64_t taken_ = 0;
};

}  // namespace lockstep::cuda
