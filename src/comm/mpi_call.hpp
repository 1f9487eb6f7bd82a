#pragma once

#include <mpi.h>

#include <cstddef>

#include "lockstep/comm/mpi_mutex.hpp"

// Calls an MPI function under the mutex, and throws unless it succeeds.
#define CALL_MPI(name, ...)                              \
  do {                                                   \
    const std::lock_guard mpi_lock(lockstep::mpi_mutex); \
    lockstep::check_mpi(name(__VA_ARGS__), #name);       \
  } while (false)

namespace lockstep {

void check_mpi(int status, const char* call);
int as_count(size_t count);

// Never blocks. A null request has ended.
bool has_ended(MPI_Request& request);

}  // namespace lockstep
