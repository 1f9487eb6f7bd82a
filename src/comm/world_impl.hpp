#pragma once

#include <mpi.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "comm/mpi_call.hpp"
#include "comm/ring.hpp"
#include "lockstep/comm/world.hpp"

namespace lockstep {

// Why this process's launcher cannot form one MPI world, or nothing if it can.
std::optional<std::string> launcher_fault();
bool was_launched();
// How many ranks the launcher says that it started; 0 if it does not say.
long launched_ranks();

// Ends the process with the message `complaint` if the main thread stops calling beat().
class Watchdog {
 public:
  Watchdog(double limit_seconds, const std::string& complaint);
  ~Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  void beat() { beats_.fetch_add(1, std::memory_order_relaxed); }

 private:
  void watch(double limit_seconds, const std::string& complaint);

  std::atomic<int64_t> beats_ = 0;
  std::mutex mutex_;
  std::condition_variable stop_;
  bool stopping_ = false;
  std::thread thread_;
};

struct World::Impl {
  MPI_Comm ranks = MPI_COMM_NULL;       // null if no launcher started this process
  MPI_Comm roll_call = MPI_COMM_NULL;   // separate, so that its messages match no others
  MPI_Comm background = MPI_COMM_NULL;  // these two are a Courier's
  std::vector<std::byte> parcel;
  int rank = 0;
  int size = 1;
  std::vector<std::string> hosts;  // by rank
  double timeout = default_hang_timeout;
  std::optional<Watchdog> watchdog;
  Ring ring;
  std::unique_ptr<Exchange> mpi_exchange;
  Exchange* exchange = &ring;

  void broadcast(std::span<std::byte> bytes, int sender);

  // Polls until `done`, and meanwhile answers roll calls (see waiting.cpp). After the timeout it
  // holds one. With `disk_progress`, the wait is for a disk, and may last much longer.
  void wait(const std::function<bool()>& done, std::string_view what,
            const std::function<int64_t()>& disk_progress = {});
  void wait(MPI_Request& request, std::string_view what);

  // In place.
  void all_reduce(void* items, size_t count, MPI_Datatype type, MPI_Op op, std::string_view what);

 private:
  bool answer_roll_calls(bool waits_for_disk);
  // Returns if the wait ended meanwhile or some rank is busy with a disk, and throws otherwise.
  void hold_roll_call(const std::function<bool()>& done, std::string_view what);
  void send(int to, int tag);
};

}  // namespace lockstep
