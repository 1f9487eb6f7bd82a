// The sources of a captured step: uniform random numbers, and values of the whole batch.

#include "backend/cuda/kernel.cuh"
#include "backend/cuda/kernel.hpp"
#include "lockstep/core/random.hpp"

namespace lockstep::cuda {
namespace {

// A thread draws once, for four elements of one sample.
KERNEL draw_uniform(int64_t draws, int64_t sample_size, uint64_t key, bool per_sample,
                    const GrainConstants* grain, AnyArray y) {
  if (thread_index() >= draws) {
    return;
  }
  const int64_t sample = thread_index() / ceil_div(sample_size, 4);
  const int64_t draw = thread_index() % ceil_div(sample_size, 4);
  const auto position = static_cast<uint32_t>(per_sample ? grain->position + sample : 0);
  const RandomWords words = random_words(key, grain->step, position, static_cast<uint32_t>(draw));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (draw * 4 + i < sample_size) {
      store_one(y, sample * sample_size + draw * 4 + i, unit_float(words.word[i]));
    }
  }
}

KERNEL read_batch_value(int index, const GrainConstants* grain, AnyArray y) {
  if (threadIdx.x == 0) {
    store_one(y, 0, grain->batch_values[index]);
  }
}

}  // namespace

template <>
Kernel make_kernel(const Uniform& op, Setup& setup) {
  const int64_t samples = op.samples();
  const int64_t sample_size = setup.out(0).size() / samples;
  return {[=](const Context& ctx) {
    launch_threads(draw_uniform, ctx.stream, samples * ceil_div(sample_size, 4), sample_size,
                   op.key, op.per_sample, ctx.grain, ctx.out(0));
  }};
}

template <>
Kernel make_kernel(const BatchValue& op, Setup& /*setup*/) {
  return {[=](const Context& ctx) {
    launch_blocks(read_batch_value, ctx.stream, 1, op.index, ctx.grain, ctx.out(0));
  }};
}

}  // namespace lockstep::cuda
