#pragma once

#include <memory>

#include "backend/cuda/runtime.hpp"
#include "lockstep/backend/cuda/cuda.hpp"

namespace lockstep::cuda {

// Collectives on device memory, in place and in the order of one stream. Every rank makes the same
// calls. All sums and maxima are of integers, so the order in which ranks combine cannot matter.
// The base class serves a rank that is alone, and does nothing.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // The arrays hold `shard` elements for each rank, in rank order.
  virtual void reduce_scatter(uint64_t* /*words*/, int64_t /*shard*/) {}
  virtual void all_gather(float* /*values*/, int64_t /*shard*/) {}
  // The ranks other than the owner may be left with partial sums.
  virtual void reduce(uint64_t* /*words*/, int64_t /*count*/, int /*owner*/) {}
  virtual void broadcast(float* /*values*/, int64_t /*count*/, int /*owner*/) {}
  virtual void sum(uint64_t* /*words*/, int64_t /*count*/) {}
  virtual void max(uint32_t* /*words*/, int64_t /*count*/) {}

  // Gives every rank the items of all, where each has filled in its own and left the others zero.
  template <class T>
  void merge(T* items, int64_t count) {
    sum(reinterpret_cast<uint64_t*>(items), count * int64_t{sizeof(T)} / int64_t{sizeof(uint64_t)});
  }

  // Throws if a collective has failed asynchronously.
  virtual void poll() {}
};

// Collective. The communicator must not outlive the stream.
std::unique_ptr<Communicator> make_communicator(World& world, const CudaOptions& options,
                                                const Stream& stream, Wait wait);

}  // namespace lockstep::cuda
