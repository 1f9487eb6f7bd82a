#pragma once

#include <memory>

#include "backend/cuda/runtime.hpp"
#include "lockstep/backend/cuda/cuda.hpp"

namespace lockstep::cuda {

// Collectives on device memory, in place and in the order of one stream. Every rank makes the same
// calls. All sums and maxima are of integers, so the order in which ranks combine cannot matter.
// As it stands, this class is the link of a rank that is alone.
class Link {
 public:
  virtual ~Link() = default;

  // These two take one piece of `piece` elements for each rank, as World's namesakes do.
  virtual void reduce_scatter(uint64_t* /*words*/, int64_t /*piece*/) {}
  virtual void all_gather(float* /*values*/, int64_t /*piece*/) {}
  virtual void sum(uint64_t* /*words*/, int64_t /*count*/) {}
  virtual void max(uint32_t* /*words*/, int64_t /*count*/) {}

  // Fails if the link has, since the last call.
  virtual void poll() {}
};

// Collective. The link must not outlive the stream.
std::unique_ptr<Link> make_link(World& world, const CudaOptions& options, const Stream& stream,
                                Wait wait);

}  // namespace lockstep::cuda
