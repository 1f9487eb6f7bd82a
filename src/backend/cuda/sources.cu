// The ops without inputs.

#include "backend/cuda/kernel.cuh"
#include "backend/cuda/kernel.hpp"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cuda {
namespace {

KERNEL fill_with_seed(int64_t count, const GrainConstants* grain, AnyArray y) {
  if (thread_index() < count) {
    store_one(y, thread_index(), grain->step.loss_seed);
  }
}

KERNEL look_up_step(Scheduled op, const GrainConstants* grain, AnyArray y) {
  if (threadIdx.x == 0) {
    store_one(y, 0, op.at(grain->step.step));
  }
}

// A thread draws once, for four elements of one sample.
KERNEL draw_mask(int64_t draws, int64_t sample_size, uint64_t key, float probability,
                 const GrainConstants* grain, AnyArray mask) {
  if (thread_index() >= draws) {
    return;
  }
  const int64_t sample = thread_index() / ceil_div(sample_size, wide);
  const int64_t draw = thread_index() % ceil_div(sample_size, wide);
  const RandomWords words =
      random_words(key, grain->step.step, static_cast<uint32_t>(grain->position + sample),
                   static_cast<uint32_t>(draw));
  Pack<wide> factors;
  for (int i = 0; i < wide; ++i) {
    factors[i] = dropout_factor(words.word[i], probability);
  }
  const int64_t at = sample * sample_size + draw * wide;
  if (sample_size % wide == 0) {
    store(mask, at, factors);
    return;
  }
#pragma unroll
  for (int i = 0; i < wide; ++i) {
    if (draw * wide + i < sample_size) {
      store_one(mask, at + i, factors[i]);
    }
  }
}

}  // namespace

template <>
Kernel make_kernel(const LossSeed& /*op*/, Setup& setup) {
  const int64_t count = setup.out(0).size();
  return {[=](const Context& ctx) {
    launch_threads(fill_with_seed, ctx.stream, count, ctx.grain, ctx.out(0));
  }};
}

template <>
Kernel make_kernel(const Scheduled& op, Setup& /*setup*/) {
  return {[=](const Context& ctx) {
    launch_blocks(look_up_step, ctx.stream, 1, op, ctx.grain, ctx.out(0));
  }};
}

template <>
Kernel make_kernel(const DropoutMask& op, Setup& setup) {
  const int64_t samples = op.shape[0];
  const int64_t sample_size = setup.out(0).size() / samples;
  return {[=](const Context& ctx) {
    launch_threads(draw_mask, ctx.stream, samples * ceil_div(sample_size, wide), sample_size,
                   op.key, op.probability, ctx.grain, ctx.out(0));
  }};
}

}  // namespace lockstep::cuda
