// Convolutions with one filter for each channel. In all three passes, a row of channels is a sum
// of products of two rows of channels, so they share one kernel and differ in a table of offsets.
// The table fixes the order of every sum.

#include <algorithm>
#include <limits>

#include "backend/cpu/blocks.hpp"
#include "backend/cpu/conv.hpp"
#include "backend/cpu/simd.hpp"

namespace lockstep::cpu {
namespace {

// For one sample: to[target] = the sum of a[term.a] * b[term.b] over the target's terms.
class RowSums {
 public:
  explicit RowSums(int64_t channels) : channels_(channels) {}

  // Offsets are given in rows of channels.
  void add_term(int64_t a, int64_t b) { terms_.push_back({floats(a), floats(b)}); }
  void end_target(int64_t to) { targets_.push_back({floats(to), std::ssize(terms_)}); }

  void run(const float* a, const float* b, float* to, bool adds) const {
    with_simd([=, this, channels = channels_]<class V>() {
      const Term* first = terms_.data();
      for (const Target& target : targets_) {
        const std::span<const Term> terms(first, terms_.data() + target.terms_end);
        float* row = to + target.offset;
        int64_t c = 0;
        for (; c + 4 * lanes_of<V> <= channels; c += 4 * lanes_of<V>) {
          sum_vectors<V, 4>(terms, a + c, b + c, row + c, adds);
        }
        for (; c + lanes_of<V> <= channels; c += lanes_of<V>) {
          sum_vectors<V, 1>(terms, a + c, b + c, row + c, adds);
        }
        for (; c + 4 <= channels; c += 4) {
          sum_vectors<Floats4, 1>(terms, a + c, b + c, row + c, adds);
        }
        for (; c < channels; ++c) {
          sum_vectors<float, 1>(terms, a + c, b + c, row + c, adds);
        }
        first += terms.size();
      }
    });
  }

 private:
  struct Term {
    int32_t a;
    int32_t b;
  };

  struct Target {
    int32_t offset;
    int64_t terms_end;
  };

  int32_t floats(int64_t rows) const { return static_cast<int32_t>(rows * channels_); }

  template <class V, int count>
  LOCKSTEP_INLINE static void sum_vectors(std::span<const Term> terms, const float* a,
                                          const float* b, float* to, bool adds) {
    constexpr int64_t lanes = lanes_of<V>;
    V sums[count] = {};
    for (const Term& term : terms) {
      const float* a_row = a + term.a;
      const float* b_row = b + term.b;
#pragma GCC unroll 4
      for (int i = 0; i < count; ++i) {
        sums[i] = mul_add(load<V>(a_row + i * lanes), load<V>(b_row + i * lanes), sums[i]);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) {
      store(to + i * lanes, adds ? load<V>(to + i * lanes) + sums[i] : sums[i]);
    }
  }

  int64_t channels_;
  std::vector<Term> terms_;
  std::vector<Target> targets_;
};

// The pixel of x under a tap of the window of y's pixel, or -1 in the padding.
int64_t pixel_under(const ConvSizes& sizes, int64_t y_pixel, int64_t tap) {
  const auto [rows, columns] = sizes.window;
  const int64_t h = rows.input_at(y_pixel / sizes.y.width, tap / columns.size);
  const int64_t w = columns.input_at(y_pixel % sizes.y.width, tap % columns.size);
  const bool inside = h >= 0 && h < sizes.x.height && w >= 0 && w < sizes.x.width;
  return inside ? h * sizes.x.width + w : -1;
}

// The pixel of y that has this tap on x's pixel, or -1.
int64_t pixel_over(const ConvSizes& sizes, int64_t x_pixel, int64_t tap) {
  const auto output = [](const WindowDim& dim, int64_t input, int64_t dim_tap, int64_t outputs) {
    const int64_t start = input + dim.padding - dim_tap * dim.dilation;
    const bool exists = start >= 0 && start % dim.stride == 0 && start / dim.stride < outputs;
    return exists ? start / dim.stride : -1;
  };
  const auto [rows, columns] = sizes.window;
  const int64_t p = output(rows, x_pixel / sizes.x.width, tap / columns.size, sizes.y.height);
  const int64_t q = output(columns, x_pixel % sizes.x.width, tap % columns.size, sizes.y.width);
  return p < 0 || q < 0 ? -1 : p * sizes.y.width + q;
}

Kernel sum_over_taps(const ConvSizes& sizes, bool forward, const Instruction& instruction,
                     PackedWeights& packed) {
  const MapSizes in = forward ? sizes.x : sizes.y;
  const MapSizes out = forward ? sizes.y : sizes.x;
  const int64_t taps = sizes.taps();
  RowSums sums(in.channels);
  for (int64_t pixel = 0; pixel < out.pixels(); ++pixel) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t source = (forward ? pixel_under : pixel_over)(sizes, pixel, tap);
      if (source >= 0) {
        sums.add_term(source, tap);
      }
    }
    sums.end_target(pixel);
  }
  const auto weights =
      packed.add(instruction.inputs[1], "taps by channels", taps * in.channels,
                 [=](const float* plain, float* copy, int /*part*/) {
                   copy_block({plain, 1, taps}, taps, in.channels, copy, in.channels);
                 });
  const auto run = [=, &instruction](const Context& ctx) {
    const float* by_tap = weights.find(ctx);
    for (int64_t n = 0; n < in.samples; ++n) {
      sums.run(ctx.at(instruction.inputs[0]) + in.offset(n, 0, 0), by_tap,
               ctx.at(instruction.outputs[0]) + out.offset(n, 0, 0), false);
    }
  };
  return {run, weights.scratch_bytes};
}

Kernel depthwise_weight_grad(const ConvSizes& sizes, const Instruction& instruction) {
  const int64_t channels = sizes.x.channels;
  const int64_t taps = sizes.taps();
  // All taps pass over one band of pixels while it is in the cache.
  constexpr int64_t band = 16;
  RowSums sums(channels);
  for (int64_t first = 0; first < sizes.y.pixels(); first += band) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t pixel = first; pixel < std::min(first + band, sizes.y.pixels()); ++pixel) {
        if (const int64_t source = pixel_under(sizes, pixel, tap); source >= 0) {
          sums.add_term(source, pixel);
        }
      }
      sums.end_target(tap);
    }
  }
  ScratchPlan plan;
  const auto by_tap = plan.take(taps * channels);
  const auto run = [=, &instruction](const Context& ctx) {
    std::fill_n(by_tap.in(ctx), taps * channels, 0.0F);
    for (int64_t n = 0; n < sizes.x.samples; ++n) {
      sums.run(ctx.at(instruction.inputs[0]) + sizes.x.offset(n, 0, 0),
               ctx.at(instruction.inputs[1]) + sizes.y.offset(n, 0, 0), by_tap.in(ctx), true);
    }
    copy_block({by_tap.in(ctx), 1, channels}, channels, taps, ctx.at(instruction.outputs[0]), taps);
  };
  return {run, plan.bytes()};
}

bool is_depthwise(const ConvSizes& sizes) {
  const int64_t rows = std::max({sizes.x.pixels(), sizes.y.pixels(), sizes.taps()});
  return sizes.groups == sizes.x.channels && sizes.groups == sizes.y.channels &&
         rows * sizes.groups <= std::numeric_limits<int32_t>::max();
}

}  // namespace

const ConvMethod depthwise_conv = {is_depthwise, sum_over_taps, depthwise_weight_grad};

}  // namespace lockstep::cpu
