#pragma once

// Adds every element of a parameter's gradient to the accumulator.

#include "backend/cuda/accumulate.cuh"

namespace lockstep::cuda {

inline constexpr int gradients_per_thread = 8;
inline constexpr int64_t gradients_per_block = int64_t{gradients_per_thread} * block_threads;

// Neighbouring threads take neighbouring elements, not packs, so that a warp's atomics coalesce.
template <class Gradient>
KERNEL add_gradient(int64_t count, Gradient gradient, GradientSums sums) {
  const double inverse_quantum = sums.inverse_quantum();
  const int64_t first = blockIdx.x * gradients_per_block + threadIdx.x;
  float values[gradients_per_thread];
#pragma unroll
  for (int i = 0; i < gradients_per_thread; ++i) {
    const int64_t at = first + int64_t{i} * block_threads;
    values[i] = at < count ? gradient[at] : 0.0F;
  }
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < gradients_per_thread; ++i) {
    const int64_t at = first + int64_t{i} * block_threads;
    if (at < count) {
      bits = sums.add(at, values[i], inverse_quantum, bits);
    }
  }
  sums.note_largest(bits);
}

// `gradient[i]` gives element i, in the parameter's row-major order.
template <class Gradient>
void add_whole_gradient(const Context& ctx, const AddGradient& op, int64_t count,
                        const Gradient& gradient) {
  launch_blocks(add_gradient<Gradient>, ctx.stream, ceil_div(count, gradients_per_block), count,
                gradient, GradientSums(ctx, op, count));
}

}  // namespace lockstep::cuda
