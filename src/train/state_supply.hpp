#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>

#include "lockstep/comm/courier.hpp"
#include "lockstep/runtime/grain_runner.hpp"

namespace lockstep {

// Brings a state, a piece at a time, to the thread of rank 0 that writes it. Each rank supplies
// what it owns: from a snapshot, so that training can go on, or else from the device, which then
// must not change. Only rank 0 touches the disk, so the run folder need not be on a shared one.
class StateSupply {
 public:
  StateSupply(const RankContext& context, bool has_snapshot);

  // These three are for the main thread. Without a snapshot, it must keep calling attend() until
  // the other thread has ended, or else abandon() it.
  void take_snapshot();
  void attend();
  void abandon();

  // For rank 0's thread, which ends with dismiss() even if it fails.
  void fetch(StateArray array, int64_t first, std::span<float> values);
  void dismiss();
  // For a thread on each other rank of a sharded state. It returns once dismissed.
  void serve();

 private:
  struct Request {
    StateArray array = {};
    Range range;  // empty to dismiss
  };

  struct Copy {
    StateArray array;
    Range range;
    std::vector<float> values = {};
  };

  void read_own(const Request& request, float* values);

  World& world_;
  Device& device_;
  Courier courier_;
  bool has_snapshot_;
  std::vector<Copy> snapshot_;

  std::mutex mutex_;  // for the rest
  std::condition_variable attended_;
  std::optional<std::pair<Request, float*>> unattended_;
  bool is_abandoned_ = false;
};

}  // namespace lockstep
