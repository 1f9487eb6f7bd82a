#pragma once

#include <cmath>
#include <string>

#include "lockstep/core/stopwatch.hpp"

namespace lockstep {

// From this call on, USR1, USR2, TERM and INT only ask for a stop, however often they come.
void catch_stop_signals();

// The signal that asked this process to stop, or 0.
int stop_signal();
std::string signal_name(int signal);

// The time that the job has left: the earlier of --time-limit and Slurm's own end time.
class Deadline {
 public:
  Deadline() = default;  // none
  // `limit_seconds` counts from the start of the process; 0 is none.
  Deadline(double limit_seconds, const Stopwatch& since_start);

  // Whether to stop now, given how long the next step and then a save would take.
  bool is_near(double step_seconds, double save_seconds) const;

 private:
  Stopwatch since_start_;
  double seconds_ = INFINITY;
};

}  // namespace lockstep
