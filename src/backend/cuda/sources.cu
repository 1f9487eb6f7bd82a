// The ops without inputs.

#include "backend/cuda/kernel.cuh"
#include "backend/cuda/tasks.hpp"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cuda {
namespace {

KERNEL fill_with_seed(int64_t count, const GrainConstants* grain, Floats y) {
  if (thread_index() < count) {
    store_one(y, thread_index(), grain->step.loss_seed);
  }
}

KERNEL look_up_step(Scheduled op, const GrainConstants* grain, Floats y) {
  if (threadIdx.x == 0) {
    store_one(y, 0, op.at(grain->step.step));
  }
}

// A thread draws once, for four elements of one sample.
KERNEL draw_mask(int64_t draws, int64_t sample_size, uint64_t key, float probability,
                 const GrainConstants* grain, Floats mask) {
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
Task prepare(const LossSeed& /*op*/, Preparation& at) {
  const int64_t count = at.out(0).size();
  return {[=](const Call& call) {
    launch_threads(fill_with_seed, call.stream, count, call.grain, call.out(0));
  }};
}

template <>
Task prepare(const Scheduled& op, Preparation& /*at*/) {
  return {[=](const Call& call) {
    launch_blocks(look_up_step, call.stream, 1, op, call.grain, call.out(0));
  }};
}

template <>
Task prepare(const DropoutMask& op, Preparation& at) {
  const int64_t samples = op.shape[0];
  const int64_t sample_size = at.out(0).size() / samples;
  return {[=](const Call& call) {
    launch_threads(draw_mask, call.stream, samples * ceil_div(sample_size, wide), sample_size,
                   op.key, op.probability, call.grain, call.out(0));
  }};
}

}  // namespace lockstep::cuda
