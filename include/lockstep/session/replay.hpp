#pragma once

#include <string>
#include <vector>

#include "lockstep/session/session.hpp"

namespace lockstep {

struct ReplayOptions {
  std::string folder;
  // From the state after `first` steps to that after `last`. If `last` is -1, it is the newest
  // checkpoint's step. If `first` is, it is that of the checkpoint before `last`, or else 0.
  int64_t first = -1;
  int64_t last = -1;
  std::string data;  // where the data is now; empty for where the run had it
  HardwareOptions hardware;
};

// On rank 0, except that all ranks have `differing_step`.
struct ReplayResult {
  int64_t start = 0;  // the step of the checkpoint, or 0; it may lie before the stretch
  int64_t last = 0;
  int64_t compared_steps = 0;
  int64_t compared_checkpoints = 0;
  int64_t differing_step = -1;  // the first
  std::string difference;
};

// Computes a stretch of a run again, and compares each step with the run's log and history, and the
// state with each checkpoint on the way. It writes nothing. `observer` gets rank 0's warnings and
// steps. Collective.
ReplayResult replay_run(World& world, const ReplayOptions& options, Observer& observer);

}  // namespace lockstep
