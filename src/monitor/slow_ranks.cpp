#include "lockstep/monitor/slow_ranks.hpp"

#include <algorithm>

#include "lockstep/core/format.hpp"

namespace lockstep {
namespace {

constexpr int64_t window_steps = 20;
constexpr int windows_to_warn = 3;
constexpr double slow_factor = 1.5;
// Below this, the difference is noise from the scheduler and costs nothing that matters.
constexpr double min_lag_nanoseconds = 1e6;

}  // namespace

StragglerDetector::StragglerDetector(World& world, Observer& observer)
    : world_(world),
      observer_(observer),
      slow_windows_(world.size()),
      hosts_(world.gather(host_name())) {}

void StragglerDetector::add(const TimeSplit& seconds, int64_t grains) {
  busy_seconds_ += seconds.compute + seconds.data_wait;
  grains_ += grains;
  if (++steps_ % window_steps == 0 && world_.size() > 1) {
    compare_ranks();
    busy_seconds_ = 0;
    grains_ = 0;
  }
}

// A rank is slow only if its time is high both per step and per grain. A healthy rank with more
// grains takes longer per step; one with fewer, whose threads idle, takes longer per grain.
void StragglerDetector::compare_ranks() {
  const int ranks = world_.size();
  // Each rank fills in its own two entries, so the sum below is an all-gather.
  std::vector<uint64_t> nanoseconds(2 * static_cast<size_t>(ranks));
  const std::span<uint64_t> by_step = std::span(nanoseconds).first(ranks);
  const std::span<uint64_t> by_grain = std::span(nanoseconds).last(ranks);
  if (grains_ > 0) {
    by_step[world_.rank()] = static_cast<uint64_t>(busy_seconds_ * 1e9) / window_steps;
    by_grain[world_.rank()] = static_cast<uint64_t>(busy_seconds_ * 1e9) / grains_;
  }
  world_.sum(nanoseconds);

  const auto median_of_busy = [](std::span<const uint64_t> times) {
    std::vector<uint64_t> busy(times.begin(), times.end());
    std::erase(busy, 0);
    std::ranges::sort(busy);
    return busy.empty() ? 0.0 : static_cast<double>(busy[(busy.size() - 1) / 2]);
  };
  const double usual_step = median_of_busy(by_step);
  const double usual_grain = median_of_busy(by_grain);
  for (int rank = 0; rank < ranks; ++rank) {
    const auto step = static_cast<double>(by_step[rank]);
    const double factor = std::min(step / usual_step, double(by_grain[rank]) / usual_grain);
    const bool slow = factor > slow_factor && step - usual_step > min_lag_nanoseconds;
    slow_windows_[rank] = slow ? slow_windows_[rank] + 1 : 0;
    if (slow_windows_[rank] == windows_to_warn) {
      observer_.warn(fmt::format(
          "rank {} on {} is slow: for {} steps it has taken {:.1f} times as long as the others, "
          "which wait for it. Check that node's load, core binding and storage",
          rank, hosts_[rank], windows_to_warn * window_steps, factor));
    }
  }
}

}  // namespace lockstep
