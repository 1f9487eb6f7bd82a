#include <algorithm>
#include <numeric>

#include "backend/cpu/dropout.hpp"
#include "backend/cpu/kernel.hpp"
#include "backend/cpu/simd.hpp"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cpu {
namespace {

constexpr int64_t philox_blocks = 64;

// random_words() for many blocks, round by round, which is the form that the compiler vectorises.
LOCKSTEP_INLINE void draw_blocks(uint64_t key, uint64_t step, uint32_t position,
                                 uint32_t first_block, uint32_t (&words)[4][philox_blocks]) {
  std::iota(words[0], words[0] + philox_blocks, first_block);
  std::fill_n(words[1], philox_blocks, position);
  std::fill_n(words[2], philox_blocks, static_cast<uint32_t>(step));
  std::fill_n(words[3], philox_blocks, static_cast<uint32_t>(step >> 32));
  auto low_key = static_cast<uint32_t>(key);
  auto high_key = static_cast<uint32_t>(key >> 32);
#pragma GCC unroll 1
  for (int round = 0; round < 10; ++round) {
#pragma GCC unroll 1
    for (int64_t i = 0; i < philox_blocks; ++i) {
      const uint32_t a = words[0][i];
      const uint32_t b = words[2][i];
      words[0][i] =
          static_cast<uint32_t>(uint64_t{b} * PHILOX_M4x32_1 >> 32) ^ words[1][i] ^ low_key;
      words[2][i] =
          static_cast<uint32_t>(uint64_t{a} * PHILOX_M4x32_0 >> 32) ^ words[3][i] ^ high_key;
      words[1][i] = b * PHILOX_M4x32_1;
      words[3][i] = a * PHILOX_M4x32_0;
    }
    low_key += PHILOX_W32_0;
    high_key += PHILOX_W32_1;
  }
}

// Elements of one sample, from `first` on. `value` turns a word into an element.
template <class ToValue>
void draw_sample(uint64_t key, uint64_t step, uint32_t position, int64_t first, int64_t count,
                 float* values, ToValue value) {
  constexpr int64_t run = 4 * philox_blocks;
  vectorised([=] {
    for (int64_t done = 0; done < count; done += run) {
      uint32_t words[4][philox_blocks];
      draw_blocks(key, step, position, static_cast<uint32_t>((first + done) / 4), words);
      float drawn[run];
      for (int64_t block = 0; block < philox_blocks; ++block) {
        for (int64_t i = 0; i < 4; ++i) {
          drawn[4 * block + i] = value(words[i][block]);
        }
      }
      std::copy_n(drawn, std::min(run, count - done), values + done);
    }
  });
}

// Calls draw(sample, first element, count) for runs that start on a multiple of 4.
template <class Draw>
void share_draws(const Context& ctx, int64_t samples, int64_t elements, Draw draw) {
  constexpr int64_t run = 64 * philox_blocks;
  const int64_t runs = ceil_div(elements, run);
  ctx.share(samples * runs, 8 * std::min(run, elements), [&](Piece piece) {
    for (int64_t item = piece.first; item < piece.end; ++item) {
      const int64_t first = item % runs * run;
      draw(item / runs, first, std::min(run, elements - first));
    }
  });
}

}  // namespace

void SampleDropout::draw(int64_t first, int64_t count, float* factors) const {
  draw_sample(key, step, position, first, count, factors,
              [p = probability](uint32_t word) { return dropout_factor(word, p); });
}

template <>
Kernel make_kernel(const DropoutMask& op, const Instruction& instruction) {
  return {[&op, &mask = instruction.outputs[0]](const Context& ctx) {
    const int64_t elements = mask.size() / mask.shape[0];
    share_draws(ctx, mask.shape[0], elements, [&](int64_t sample, int64_t first, int64_t count) {
      const SampleDropout dropout = {op.key, op.probability,
                                     static_cast<uint64_t>(ctx.constants->step),
                                     static_cast<uint32_t>(ctx.span.position + sample)};
      dropout.draw(first, count, ctx.at(mask) + sample * elements + first);
    });
  }};
}

template <>
Kernel make_kernel(const Uniform& op, const Instruction& instruction) {
  return {[&op, &y = instruction.outputs[0]](const Context& ctx) {
    const int64_t elements = y.size() / op.samples();
    share_draws(ctx, op.samples(), elements, [&](int64_t sample, int64_t first, int64_t count) {
      draw_sample(op.key, ctx.constants->step, op.per_sample ? ctx.span.position + sample : 0,
                  first, count, ctx.at(y) + sample * elements + first,
                  [](uint32_t word) { return unit_float(word); });
    });
  }};
}

template <>
Kernel make_kernel(const BatchValue& op, const Instruction& instruction) {
  return {[&op, &y = instruction.outputs[0]](const Context& ctx) {
    *ctx.at(y) = ctx.constants->batch_values[op.index];
  }};
}

}  // namespace lockstep::cpu
