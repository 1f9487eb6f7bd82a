#pragma once

#include <mutex>

namespace lockstep {

// Held during every MPI call, since a Courier's thread makes some too. MPI_THREAD_MULTIPLE would
// make it needless, but turns off the fast transports of many sites' MPI.
inline std::mutex mpi_mutex;

}  // namespace lockstep
