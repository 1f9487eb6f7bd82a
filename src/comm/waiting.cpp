// Timeouts. A rank that has waited too long holds a roll call: it sends a message to all others,
// and every rank that is itself waiting answers. The silent ones are those that did not arrive.

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "comm/world_impl.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/stopwatch.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

enum Tag { call_tag, waiting_tag, disk_tag };

constexpr double answer_seconds = 2;

// One write or fsync can take minutes on a busy parallel file system.
double disk_timeout(double timeout) {
  return std::max(10 * timeout, default_hang_timeout);
}

// The sender of a message with this tag, if one has come.
std::optional<int> receive(MPI_Comm ranks, int tag) {
  int found = 0;
  MPI_Status status;
  CALL_MPI(MPI_Iprobe, MPI_ANY_SOURCE, tag, ranks, &found, &status);
  if (found == 0) {
    return std::nullopt;
  }
  CALL_MPI(MPI_Recv, nullptr, 0, MPI_BYTE, status.MPI_SOURCE, tag, ranks, MPI_STATUS_IGNORE);
  return status.MPI_SOURCE;
}

std::string list_ranks(const std::vector<int>& ranks, const std::vector<std::string>& hosts) {
  constexpr size_t max_listed = 16;
  std::vector<std::string> names;
  for (size_t i = 0; i < std::min(ranks.size(), max_listed); ++i) {
    const size_t rank = ranks[i];
    names.push_back(
        fmt::format("rank {}{}", rank, rank < hosts.size() ? " on " + hosts[rank] : ""));
  }
  if (ranks.size() > max_listed) {
    names.push_back(fmt::format("{} more", ranks.size() - max_listed));
  }
  return lockstep::join(names, ", ");
}

}  // namespace

void World::Impl::wait(const std::function<bool()>& done, std::string_view what,
                       const std::function<int64_t()>& disk_progress) {
  // The timeouts are staggered by rank, so that usually only one rank reports the hang.
  const double limit = disk_progress ? disk_timeout(timeout) : timeout + 0.25 * std::min(rank, 4);
  double waited = 0;
  double deadline = limit;
  int64_t progress = 0;
  for (Stopwatch poll; !done();) {
    // A long gap between polls means that this rank was suspended, as whole jobs can be.
    waited += std::min(poll.lap(), 1.0);
    if (watchdog) {
      watchdog->beat();
    }
    // MPI moves data only while it is polled, so sleep only in a long wait or for a disk.
    if (waited > 1 || disk_progress) {
      usleep(200);
    } else {
      sched_yield();
    }
    if (waited < 0.05 || timeout == 0) {
      continue;
    }
    // The rank that holds the roll call will report the hang, so allow it time. It cannot diagnose
    // a stalled disk, so that deadline stays.
    if (answer_roll_calls(bool(disk_progress)) && !disk_progress) {
      deadline = std::max(deadline, waited + 2 * answer_seconds);
    }
    if (disk_progress) {
      const int64_t before = std::exchange(progress, disk_progress());
      deadline = progress == before ? deadline : waited + limit;
    }
    if (waited > deadline) {
      if (disk_progress) {
        fail("the disk made no progress for {} while waiting for {}; check the file system",
             duration_text(limit), what);
      }
      hold_roll_call(done, what);
      deadline = waited + limit;
    }
  }
}

void World::Impl::wait(MPI_Request& request, std::string_view what) {
  wait([&] { return has_ended(request); }, what);
}

void World::Impl::send(int to, int tag) {
  MPI_Request request = MPI_REQUEST_NULL;
  const std::lock_guard lock(mpi_mutex);
  // A failed send is ignored: the rank is then reported as missing.
  if (MPI_Isend(nullptr, 0, MPI_BYTE, to, tag, roll_call, &request) == MPI_SUCCESS) {
    MPI_Request_free(&request);
  }
}

bool World::Impl::answer_roll_calls(bool waits_for_disk) {
  bool was_called = false;
  while (const auto caller = size > 1 ? receive(roll_call, call_tag) : std::nullopt) {
    send(*caller, waits_for_disk ? disk_tag : waiting_tag);
    was_called = true;
  }
  return was_called;
}

void World::Impl::hold_roll_call(const std::function<bool()>& done, std::string_view what) {
  std::vector<int> missing;
  for (int other = 0; other < size; ++other) {
    if (other != rank) {
      missing.push_back(other);
    }
  }
  // Late answers to an earlier call say nothing about now.
  while (size > 1 && (receive(roll_call, waiting_tag) || receive(roll_call, disk_tag))) {
  }
  for (const int other : missing) {
    send(other, call_tag);
  }
  for (const Stopwatch waited; !missing.empty() && waited.seconds() < answer_seconds; usleep(200)) {
    if (watchdog) {
      watchdog->beat();
    }
    answer_roll_calls(false);
    if (done() || receive(roll_call, disk_tag)) {
      return;
    }
    while (const auto answered = receive(roll_call, waiting_tag)) {
      std::erase(missing, *answered);
    }
  }
  const std::string culprit = missing.empty()
                                  ? "every rank is waiting, so a device or the network has stalled"
                                  : list_ranks(missing, hosts) + " did not arrive";
  fail(
      "waited {} for {}: {}. Run the same command again to resume; if that was only slow, raise "
      "--hang-timeout",
      duration_text(timeout), what, culprit);
}

Watchdog::Watchdog(double limit_seconds, const std::string& complaint)
    : thread_([this, limit_seconds, complaint] { watch(limit_seconds, complaint); }) {}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stop_.notify_one();
  thread_.join();
}

// Counts ticks rather than reading the clock, so that a suspended job is not taken for a hung one.
void Watchdog::watch(double limit_seconds, const std::string& complaint) {
  constexpr int ticks_to_limit = 20;
  const std::chrono::duration<double> tick(limit_seconds / ticks_to_limit);
  std::unique_lock lock(mutex_);
  int64_t seen = 0;
  for (int quiet_ticks = 0; quiet_ticks < ticks_to_limit; ++quiet_ticks) {
    if (stop_.wait_for(lock, tick, [&] { return stopping_; })) {
      return;
    }
    if (const int64_t beats = beats_.load(); beats != seen) {
      seen = beats;
      quiet_ticks = -1;
    }
  }
  // The main thread is stuck, so nothing can be thrown to it.
  std::fprintf(stderr, "lockstep: %s\n", complaint.c_str());
  _exit(static_cast<int>(ExitCode::failure));
}

}  // namespace lockstep
