#include "backend/cuda/workers.hpp"

#include <cudnn.h>

#include <algorithm>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::cuda {
namespace {

// The driver has eight hardware queues unless told otherwise; more streams would only share them.
constexpr int64_t max_workers = 8;
// A generous guess: an instruction is a few kernels, and each takes about 10 KB in a graph.
constexpr int64_t graph_bytes_per_instruction = 32 << 10;
constexpr int64_t staging_block_bytes = 16 << 20;
constexpr int64_t max_staged_bytes = 512 << 20;

}  // namespace

Worker::Worker()
    : cublas_workspace(Memory::on_device(cublas_workspace_bytes)),
      cudnn(LIBRARY_FUNCTION(cudnnDestroy)) {
  LIBRARY_CALL(cudnnCreate, cudnn.out_param());
  LIBRARY_CALL(cudnnSetStream, cudnn, stream);
}

Workers::Workers(int ranks_on_gpu, Wait wait)
    : ranks_on_gpu_(ranks_on_gpu),
      wait_(std::move(wait)),
      graph_room_(reserved_memory() / 2 / ranks_on_gpu / graph_bytes_per_instruction) {
  workers_.emplace_back();
}

void Workers::make_room(int64_t bytes, const std::string& grain) {
  if (bytes <= bytes_each_) {
    return;
  }
  int64_t room = usable_memory();
  for (const Worker& worker : workers_) {
    room += worker.memory.bytes();
  }
  if (bytes > room) {
    refuse("{} needs {} of GPU memory, but {} is left beside the model; lower --grain", grain,
           bytes_text(bytes), bytes_text(room));
  }
  reset();
  bytes_each_ = bytes;
  const int64_t fitting = room / ranks_on_gpu_ / (bytes + cublas_workspace_bytes);
  limit_ = std::clamp<int64_t>(fitting, 1, max_workers);
}

bool Workers::take_graph_room(int64_t instructions) {
  const bool fits = instructions <= graph_room_;
  graph_room_ -= fits ? instructions : 0;
  return fits;
}

Worker& Workers::take(size_t index, size_t buckets) {
  while (workers_.size() <= index) {
    workers_.emplace_back();
  }
  Worker& worker = workers_[index];
  if (worker.memory.bytes() == 0) {
    worker.memory = Memory::on_device(bytes_each_);
  }
  while (worker.finished.size() < buckets) {
    worker.finished.push_back(ordering_event());
  }
  return worker;
}

void Workers::wait_for_all() const {
  for (const Worker& worker : workers_) {
    wait_(worker.stream);
  }
}

void Workers::reset() {
  wait_for_all();
  for (Worker& worker : workers_) {
    worker.memory = {};
  }
  bytes_each_ = 0;
  ++generation_;
}

std::byte* Staging::take(int64_t bytes) {
  bytes = round_up(bytes, alignment_bytes);
  while (block_ < blocks_.size() && used_in_block_ + bytes > blocks_[block_].bytes()) {
    ++block_;
    used_in_block_ = 0;
  }
  if (block_ == blocks_.size()) {
    // With room to spare, so that the small inputs beside a large one need no block of their own.
    blocks_.push_back(Memory::pinned(bytes + staging_block_bytes));
  }
  taken_ += bytes;
  return blocks_[block_].as() + std::exchange(used_in_block_, used_in_block_ + bytes);
}

void Staging::reuse() {
  block_ = 0;
  used_in_block_ = 0;
  taken_ = 0;
}

bool Staging::full() const {
  return taken_ >= max_staged_bytes;
}

}  // namespace lockstep::cuda
