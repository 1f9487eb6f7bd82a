#pragma once

#include <vector>

#include "backend/buckets.hpp"
#include "backend/cpu/kernel.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/compiler/schedule.hpp"

namespace lockstep::cpu {

class CpuProgram : public Program {
 public:
  CpuProgram(Schedule schedule, BucketPlan buckets, PackedWeights& packed, int workers);

  const Schedule& schedule() const override { return schedule_; }
  int64_t default_grains_in_flight() const override {
    return buckets_.windows.empty() ? cpu_grains_per_worker * workers_ : 1;
  }
  int64_t grains_at_once(int64_t in_flight) const override {
    return buckets_.windows.empty() ? cpu_teams(workers_, in_flight) : 1;
  }

  const std::vector<Kernel>& kernels() const { return kernels_; }
  // A team's memory holds the arena, the grain's scratch, and then each thread's scratch.
  int64_t grain_bytes() const { return schedule_.arena_bytes + scratch_bytes_; }
  int64_t thread_bytes() const { return thread_bytes_; }

  const BucketPlan& buckets() const { return buckets_; }

 private:
  Schedule schedule_;
  BucketPlan buckets_;
  int workers_;
  std::vector<Kernel> kernels_;
  int64_t scratch_bytes_ = 0;
  int64_t thread_bytes_ = 0;
};

// The CPU's graph passes, for lower(); see passes.cpp.
std::vector<Pass> passes_for(ProgramOptions options);

}  // namespace lockstep::cpu
