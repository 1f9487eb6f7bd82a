#include "comm/mpi_call.hpp"

#include <climits>

#include "lockstep/core/error.hpp"

namespace lockstep {

void check_mpi(int status, const char* call) {
  if (status != MPI_SUCCESS) {
    char text[MPI_MAX_ERROR_STRING] = {};
    int length = 0;
    MPI_Error_string(status, text, &length);
    fail("{} failed: {}. Another rank has probably died; run the same command again to resume",
         call, text);
  }
}

int as_count(size_t count) {
  if (count > INT_MAX) {
    fail("cannot send {} items in one MPI call", count);
  }
  return static_cast<int>(count);
}

bool has_ended(MPI_Request& request) {
  int ended = 0;
  CALL_MPI(MPI_Test, &request, &ended, MPI_STATUS_IGNORE);
  return ended != 0;
}

}  // namespace lockstep
