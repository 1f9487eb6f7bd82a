#include "lockstep/comm/courier.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>

#include "comm/world_impl.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/stopwatch.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {

// A message lies in the World's buffer, which outlives a transfer that was given up.
void Courier::send(int to, std::span<const std::byte> bytes) {
  World::Impl& impl = *world_.impl_;
  impl.parcel.assign(bytes.begin(), bytes.end());
  MPI_Request request = MPI_REQUEST_NULL;
  CALL_MPI(MPI_Isend, impl.parcel.data(), as_count(bytes.size()), MPI_BYTE, to, 0, impl.background,
           &request);
  wait_until([&] { return has_ended(request); }, to, impl.timeout);
}

void Courier::receive(int from, std::span<std::byte> bytes) {
  World::Impl& impl = *world_.impl_;
  impl.parcel.resize(bytes.size());
  MPI_Request request = MPI_REQUEST_NULL;
  CALL_MPI(MPI_Irecv, impl.parcel.data(), as_count(bytes.size()), MPI_BYTE, from, 0,
           impl.background, &request);
  wait_until([&] { return has_ended(request); }, from, impl.timeout);
  std::ranges::copy(impl.parcel, bytes.begin());
}

void Courier::wait_for_message(int from) const {
  const auto has_come = [&] {
    int found = 0;
    CALL_MPI(MPI_Iprobe, from, 0, world_.impl_->background, &found, MPI_STATUS_IGNORE);
    return found != 0;
  };
  wait_until(has_come, from, 0);
}

void Courier::wait_until(const std::function<bool()>& done, int peer, double timeout) const {
  constexpr double awake_seconds = 0.02;
  constexpr double patient_seconds = 5;
  double waited = 0;
  for (Stopwatch poll; !done();) {
    // A long gap between polls means that this rank was suspended, as whole jobs can be.
    waited += std::min(poll.lap(), 1.0);
    if ((timeout > 0 && waited > timeout) || (is_impatient_ && waited > patient_seconds)) {
      fail(
          "rank {} on {} did not answer for {} during a save. Run the same command again to resume",
          peer, world_.impl_->hosts[peer], duration_text(waited));
    }
    // MPI moves data only while it is polled, but a long wait must leave the core to the training.
    if (waited < awake_seconds) {
      sched_yield();
    } else {
      usleep(500);
    }
  }
}

}  // namespace lockstep
