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
  virtual void sum(uint64_t* /*words*/, int64_t /*count*/) {}
  virtual void max(uint32_t* /*words*/, int64_t /*count*/) {}

  // Throws if a collective has failed asynchronously.
  virtual void poll() {}
};

// Collective. The communicator must not outlive the stream.
std::unique_ptr<Communicator> make_communicator(World& world, const CudaOptions& options,
                                                const Stream& stream, Wait wait);

}  // namespace lockstep::cuda
