#pragma once

#include <vector>

#include "backend/cpu/kernel_library.hpp"

namespace lockstep::cpu {

class CpuProgram : public Program {
 public:
  CpuProgram(Schedule schedule, const ModelSpec& spec, KernelLibrary& library, int workers);

  const Schedule& schedule() const override { return schedule_; }
  int64_t default_grains_in_flight() const override;

  const std::vector<Kernel>& kernels() const { return kernels_; }
  int64_t worker_bytes() const { return schedule_.arena_bytes + scratch_bytes_; }

  // No later kernel than this one adds to the gradient from the returned float on.
  int64_t open_end_after(size_t kernel) const { return open_ends_[kernel]; }

 private:
  Schedule schedule_;
  int workers_;
  std::vector<Kernel> kernels_;
  std::vector<int64_t> open_ends_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace lockstep::cpu
