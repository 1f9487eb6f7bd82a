#pragma once

#include <mpi.h>

#include <memory>

#include "lockstep/comm/world.hpp"

namespace lockstep {

// The large collectives of a step, as World describes them. They do not block, and run one at a
// time.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual void start_reduce_scatter(std::span<uint64_t> words) = 0;
  virtual void start_all_gather(std::span<float> values) = 0;
  virtual void start_reduce(std::span<uint64_t> words, int owner) = 0;
  // Does all that can be done without waiting, and returns whether the collective is complete.
  virtual bool advance() = 0;
};

// By MPI's own collectives, which a site may have tuned for its fabric.
std::unique_ptr<Exchange> make_mpi_exchange(MPI_Comm ranks, int rank, int size);

}  // namespace lockstep
