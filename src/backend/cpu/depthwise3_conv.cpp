// The usual depthwise convolution: 3x3, padded by 1, of stride 1 or 2. A vector of channels slides
// along three rows with its nine weights, or their sums, in registers. Every sum runs first to
// last.

#include <algorithm>
#include <array>

#include "backend/cpu/blocks.hpp"
#include "backend/cpu/conv.hpp"
#include "backend/cpu/lanes.hpp"
#include "backend/cpu/partial_sums.hpp"

namespace lockstep::cpu {
namespace {

// The three rows of x under one row of y.
struct RowsUnder {
  std::array<const float*, 3> rows;
  int64_t width;
  int64_t channels;

  // `zeros` stands for a row in the padding.
  RowsUnder(const float* x, const MapSizes& sizes, int64_t sample, int64_t middle,
            const float* zeros)
      : width(sizes.width), channels(sizes.channels) {
    for (int r = 0; r < 3; ++r) {
      const int64_t h = middle + r - 1;
      rows[r] = h >= 0 && h < sizes.height ? x + sizes.offset(sample, h, 0) : zeros;
    }
  }

  template <class Part>
  LOCKSTEP_INLINE auto column(Part part, int64_t w) const {
    const int64_t at = w * channels;
    // The hardware prefetcher misses these strides, so prefetch the next row.
    __builtin_prefetch(rows[2] + at + width * channels + part.first);
    return std::array{part.of(rows[0] + at), part.of(rows[1] + at), part.of(rows[2] + at)};
  }
};

// `weights` starts at the top of one column of the window.
template <class V>
LOCKSTEP_INLINE V add_column(const std::array<V, 3>& x, const V* weights, const V& sum) {
  return mul_add(x[2], weights[6], mul_add(x[1], weights[3], mul_add(x[0], weights[0], sum)));
}

template <class V, class Part>
LOCKSTEP_INLINE void convolve_row(const RowsUnder& x, int64_t stride, const float* by_tap,
                                  Part part, float* y) {
  V weights[9];
#pragma GCC unroll 9
  for (int tap = 0; tap < 9; ++tap) {
    weights[tap] = part.of(by_tap + tap * x.channels);
  }
  V next = {};
  if (stride == 1) {
    V sum = {};
    for (int64_t w = 0; w < x.width; ++w) {
      const std::array<V, 3> column = x.column(part, w);
      __builtin_prefetch(y + (x.width + w) * x.channels + part.first);
      if (w > 0) {
        part.set(y + (w - 1) * x.channels, add_column(column, weights + 2, sum));
      }
      sum = add_column(column, weights + 1, next);
      next = add_column(column, weights, V{});
    }
    return part.set(y + (x.width - 1) * x.channels, sum);
  }
  for (int64_t w = 0; w < x.width; w += 2, y += x.channels) {
    V sum = add_column(x.column(part, w), weights + 1, next);
    if (w + 1 < x.width) {
      const std::array<V, 3> column = x.column(part, w + 1);
      sum = add_column(column, weights + 2, sum);
      next = add_column(column, weights, V{});
    }
    part.set(y, sum);
  }
}

template <class V, class Part>
LOCKSTEP_INLINE void add_row_gradient(const RowsUnder& x, int64_t stride, const float* dy,
                                      Part part, float* by_tap) {
  V sums[9] = {};
  const auto add = [&](const std::array<V, 3>& column, int s, const V& gradient)
                       LOCKSTEP_INLINE_LAMBDA {
                         sums[s] = mul_add(column[0], gradient, sums[s]);
                         sums[3 + s] = mul_add(column[1], gradient, sums[3 + s]);
                         sums[6 + s] = mul_add(column[2], gradient, sums[6 + s]);
                       };
  V before = {};
  V here = part.of(dy);
  for (int64_t w = 0; w < x.width; w += stride) {
    dy += x.channels;
    const V after = w + stride < x.width ? part.of(dy) : V{};
    const std::array<V, 3> middle = x.column(part, w);
    add(middle, 1, here);
    if (stride == 1) {
      add(middle, 0, after);
      add(middle, 2, before);
      before = here;
    } else if (w + 1 < x.width) {
      const std::array<V, 3> between = x.column(part, w + 1);
      add(between, 0, after);
      add(between, 2, here);
    }
    here = after;
  }
#pragma GCC unroll 9
  for (int tap = 0; tap < 9; ++tap) {
    float* total = by_tap + tap * x.channels;
    part.set(total, part.of(total) + sums[tap]);
  }
}

// Calls visit.operator()<V>(rows of x, offset of the row of y, a vector's channels) for some `rows`
// of y, counted through all samples.
template <class Visit>
void for_each_row_and_vector(const ConvSizes& sizes, const float* x, const float* zeros, Piece rows,
                             Visit visit) {
  with_simd([=]<class V>() {
    for (int64_t row = rows.first; row < rows.end; ++row) {
      const int64_t middle = row % sizes.y.height * sizes.window.rows.stride;
      const RowsUnder under(x, sizes.x, row / sizes.y.height, middle, zeros);
      for_columns<V>(0, sizes.x.channels, [&](auto part) LOCKSTEP_INLINE_LAMBDA {
        visit.template operator()<V>(under, sizes.y.offset(0, row, 0), part);
      });
    }
  });
}

// With stride 1, the input's gradient is the forward pass with the weights flipped.
Kernel slide_weights(const ConvSizes& sizes, bool forward, const Instruction& instruction,
                     PackedWeights& packed) {
  if (!forward && (sizes.window.rows.stride != 1 || sizes.window.columns.stride != 1)) {
    return depthwise_conv.apply_weights(sizes, forward, instruction, packed);
  }
  const int64_t channels = sizes.x.channels;
  const auto pack = [=](const float* plain, float* copy, int /*part*/) {
    copy_block(forward ? Matrix{plain, 1, 9} : Matrix{plain + 8, -1, 9}, 9, channels, copy,
               channels);
  };
  const auto weights = packed.add(instruction.inputs[1], forward ? "3x3 taps" : "3x3 taps, flipped",
                                  9 * channels, pack);
  ScratchPlan plan(weights.scratch_bytes);
  const int64_t row_floats = sizes.x.width * channels;
  const auto zeros = plan.take(row_floats);
  return plan.kernel([=, &instruction, stride = sizes.window.columns.stride](const Context& ctx) {
    const float* by_tap = weights.find(ctx);
    float* y = ctx.at(instruction.outputs[0]);
    std::fill_n(zeros.in(ctx), row_floats, 0.0F);
    ctx.share(sizes.y.samples * sizes.y.height, 2 * row_floats, [&](Piece rows) {
      for_each_row_and_vector(
          sizes, ctx.at(instruction.inputs[0]), zeros.in(ctx), rows,
          [=]<class V>(const RowsUnder& under, int64_t in_y, auto part)
              LOCKSTEP_INLINE_LAMBDA { convolve_row<V>(under, stride, by_tap, part, y + in_y); });
    });
  });
}

Kernel depthwise3_weight_grad(const ConvSizes& sizes, const Instruction& instruction) {
  const int64_t channels = sizes.x.channels;
  const int64_t row_floats = sizes.x.width * channels;
  const int64_t all_rows = sizes.y.samples * sizes.y.height;
  const int64_t band = ceil_div(8192, row_floats);
  ScratchPlan plan;
  const auto zeros = plan.take(row_floats);
  const PartialSums partial(plan, ceil_div(all_rows, band), 9 * channels);
  return plan.kernel([=, &instruction, stride = sizes.window.columns.stride](const Context& ctx) {
    const float* dy = ctx.at(instruction.inputs[1]);
    std::fill_n(zeros.in(ctx), row_floats, 0.0F);
    const auto add_band = [&](const PartialSums::Step& step) {
      if (!step.adds) {
        std::fill_n(step.sums, 9 * channels, 0.0F);
      }
      const Piece rows = {step.block * band, std::min(all_rows, (step.block + 1) * band)};
      for_each_row_and_vector(sizes, ctx.at(instruction.inputs[0]), zeros.in(ctx), rows,
                              [=, sums = step.sums]<class V>(const RowsUnder& under, int64_t in_y,
                                                             auto part) LOCKSTEP_INLINE_LAMBDA {
                                add_row_gradient<V>(under, stride, dy + in_y, part, sums);
                              });
    };
    const float* by_tap = partial.sum(ctx, 2 * band * row_floats, 1, add_band);
    copy_block({by_tap, 1, channels}, channels, 9, ctx.at(instruction.outputs[0]), 9);
  });
}

bool is_depthwise3(const ConvSizes& sizes) {
  const auto fits = [](const WindowDim& dim) {
    return dim.size == 3 && dim.stride <= 2 && dim.padding == 1 && dim.dilation == 1;
  };
  return depthwise_conv.suits(sizes) && fits(sizes.window.rows) && fits(sizes.window.columns);
}

}  // namespace

const ConvMethod depthwise3_conv = {is_depthwise3, slide_weights, depthwise3_weight_grad};

}  // namespace lockstep::cpu
