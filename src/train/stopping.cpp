#include "lockstep/train/stopping.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <utility>

namespace lockstep {
namespace {

constexpr std::pair<int, const char*> stop_signals[] = {
    {SIGUSR1, "USR1"}, {SIGUSR2, "USR2"}, {SIGTERM, "TERM"}, {SIGINT, "INT"}};

std::atomic<int> caught_signal = 0;

extern "C" void record_signal(int signal) {
  caught_signal.store(signal);
}

}  // namespace

void catch_stop_signals() {
  struct sigaction action = {};
  action.sa_handler = record_signal;
  action.sa_flags = SA_RESTART;
  sigset_t caught;
  sigemptyset(&caught);
  for (const auto& [signal, name] : stop_signals) {
    sigaction(signal, &action, nullptr);
    sigaddset(&caught, signal);
  }
  // A process inherits its parent's blocked signals.
  pthread_sigmask(SIG_UNBLOCK, &caught, nullptr);
}

int stop_signal() {
  return caught_signal.load();
}

std::string signal_name(int signal) {
  for (const auto& [known, name] : stop_signals) {
    if (known == signal) {
      return name;
    }
  }
  return std::to_string(signal);
}

Deadline::Deadline(double limit_seconds, const Stopwatch& since_start)
    : since_start_(since_start), seconds_(limit_seconds > 0 ? limit_seconds : INFINITY) {
  const char* slurm_end = std::getenv("SLURM_JOB_END_TIME");
  const double end = slurm_end == nullptr ? 0 : std::strtod(slurm_end, nullptr);
  const double left = end - static_cast<double>(std::time(nullptr));
  // An end in the past is stale: the job's limit was raised after it began.
  if (left > 0) {
    seconds_ = std::min(seconds_, since_start.seconds() + left);
  }
}

bool Deadline::is_near(double step_seconds, double save_seconds) const {
  const double reserve = std::min(seconds_ / 10, 30.0);
  return since_start_.seconds() + 2 * (step_seconds + save_seconds) + reserve > seconds_;
}

}  // namespace lockstep
