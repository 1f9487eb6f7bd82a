#pragma once

#include <algorithm>
#include <vector>

#include "backend/cpu/kernel.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/compiler/schedule.hpp"

namespace lockstep::cpu {

class CpuProgram : public Program {
 public:
  // `bucket_ends` comes from Reducer::bucket_ends().
  CpuProgram(Schedule schedule, std::vector<size_t> bucket_ends, PackedWeights& packed,
             int workers);

  const Schedule& schedule() const override { return schedule_; }
  int64_t default_grains_in_flight() const override { return cpu_grains_per_worker * workers_; }

  const std::vector<Kernel>& kernels() const { return kernels_; }
  // A team's memory holds the arena, the grain's scratch, and then each thread's scratch.
  int64_t grain_bytes() const { return schedule_.arena_bytes + scratch_bytes_; }
  int64_t thread_bytes() const { return thread_bytes_; }

  // The number of gradient buckets to which no later kernel adds.
  size_t complete_buckets_after(size_t kernel) const {
    return std::ranges::upper_bound(bucket_ends_, kernel + 1) - bucket_ends_.begin();
  }

 private:
  Schedule schedule_;
  std::vector<size_t> bucket_ends_;
  int workers_;
  std::vector<Kernel> kernels_;
  int64_t scratch_bytes_ = 0;
  int64_t thread_bytes_ = 0;
};

// The CPU's graph passes, for lower(); see passes.cpp.
extern const std::vector<Pass> passes;

}  // namespace lockstep::cpu
