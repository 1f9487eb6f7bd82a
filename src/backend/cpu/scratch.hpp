#pragma once

#include <utility>

#include "backend/cpu/kernel.hpp"

namespace lockstep::cpu {

// Hands out a kernel's scratch memory: the grain's, and that which each thread has for itself.
class ScratchPlan {
 public:
  struct Part {
    int64_t offset;
    float* in(const Context& ctx) const { return reinterpret_cast<float*>(ctx.scratch + offset); }
  };

  struct ThreadPart {
    int64_t offset;
    float* in(std::byte* scratch) const { return reinterpret_cast<float*>(scratch + offset); }
  };

  explicit ScratchPlan(int64_t taken_bytes = 0) : bytes_(taken_bytes) {}

  Part take(int64_t floats) { return {advance(bytes_, floats)}; }
  ThreadPart take_per_thread(int64_t floats) { return {advance(thread_bytes_, floats)}; }

  Kernel kernel(std::function<void(const Context&)> run) const {
    return {std::move(run), bytes_, thread_bytes_};
  }

 private:
  static int64_t advance(int64_t& bytes, int64_t floats) {
    return std::exchange(bytes, bytes + round_up(floats * byte_size(DType::f32), alignment_bytes));
  }

  int64_t bytes_;
  int64_t thread_bytes_ = 0;
};

}  // namespace lockstep::cpu
