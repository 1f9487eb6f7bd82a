#pragma once

#include <atomic>
#include <vector>

#include "backend/cpu/accumulator.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/core/stopwatch.hpp"

namespace lockstep::cpu {

// Sums the accumulator over the ranks, a bucket at a time, while the backward pass is still at work
// on earlier layers. Each bucket is reduce-scattered, converted and all-gathered before the next
// begins, so all ranks send in one order, however their timing differs.
class Exchange {
 public:
  Exchange(World& world, Accumulator& accumulator, int64_t floats);

  void begin(const StepConstants& constants);
  bool is_due() const { return bucket_ < buckets_.size(); }

  // The rank's last grains of the step. Any worker may then note that one of them adds no more to
  // the floats from `open_end` on; all else is for the main thread.
  void await_grains(size_t count);
  void note_progress(size_t grain, int64_t open_end) { open_ends_[grain] = open_end; }

  // Neither blocks. Only the time between kernels is lost to the computation.
  void advance_while_idle();
  void advance_between_kernels();

  // Collective. It waits, under the hang timeout, for what is left, and returns the seconds that
  // this step's exchange has taken from the computation.
  double finish();

  const ExchangeCosts& costs() const { return costs_; }

 private:
  enum class Phase { waiting, summing, sharing };

  void advance(int64_t open_end);

  World& world_;
  Accumulator& accumulator_;
  std::vector<Range> buckets_;  // none for a rank that is alone
  size_t bucket_ = 0;
  Phase phase_ = Phase::waiting;
  std::vector<std::atomic<int64_t>> open_ends_;  // by grain
  Stopwatch under_way_;                          // of this bucket
  double exposed_seconds_ = 0;
  ExchangeCosts costs_;
};

}  // namespace lockstep::cpu
