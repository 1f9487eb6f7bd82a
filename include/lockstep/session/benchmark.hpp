#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lockstep/session/session.hpp"

namespace lockstep {

struct BenchOptions {
  int64_t steps = 0;  // if positive, it replaces `seconds`
  double seconds = 5;
  bool profile = true;
};

struct BenchResult {
  // What only the CPU back end measures. The seconds and bytes are this rank's, for one step.
  struct Cpu {
    double peak_gigaflops = 0;  // of all ranks' threads
    double sum_seconds = 0;     // of the average worker
    double exchange_seconds = 0;
    int64_t sent_bytes = 0;
    double sent_during_backward = 0;  // a fraction of `sent_bytes`
  };
  struct OpTime {
    std::string layer;
    std::string op;
    double seconds = 0;
  };

  int64_t steps = 0;
  int64_t samples = 0;
  double seconds = 0;
  TimeSplit split;
  double flops_per_sample = 0;
  int64_t peak_bytes = 0;  // of all ranks
  std::optional<Cpu> cpu;
  std::vector<OpTime> profile;  // of one grain on one worker, slowest first; only on rank 0

  double samples_per_second() const { return static_cast<double>(samples) / seconds; }
  double step_seconds() const { return seconds / static_cast<double>(steps); }
  double gigaflops() const { return flops_per_sample * samples_per_second() / 1e9; }
  double exposed_seconds() const { return split.communication / double(steps); }
};

// Warms up, then times the session's steps. Collective.
BenchResult benchmark(Session& session, const BenchOptions& options);

}  // namespace lockstep
