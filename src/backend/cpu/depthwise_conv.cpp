// Convolutions with one filter for each channel. In all three passes, a row of channels is a sum
// of products of two rows of channels, so they share one kernel and differ in a table of offsets.
// The table fixes the order of every sum.

#include <algorithm>
#include <limits>

#include "backend/cpu/blocks.hpp"
#include "backend/cpu/conv.hpp"
#include "backend/cpu/lanes.hpp"
#include "backend/cpu/partial_sums.hpp"

namespace lockstep::cpu {
namespace {

// For one sample: to[target] = the sum of a[term.a] * b[term.b] over the target's terms.
class RowSums {
 public:
  explicit RowSums(int64_t channels) : channels_(channels) {}

  // Offsets are given in rows of channels.
  void add_term(int64_t a, int64_t b) { terms_.push_back({floats(a), floats(b)}); }
  void end_target(int64_t to) { targets_.push_back({floats(to), std::ssize(terms_)}); }

  int64_t targets() const { return std::ssize(targets_); }
  int64_t terms() const { return std::ssize(terms_); }

  // The targets [first, end), for the channels [from, until).
  void run(const float* a, const float* b, float* to, bool adds, int64_t first, int64_t end,
           int64_t from, int64_t until) const {
    with_simd([=, this]<class V>() {
      const Term* term = terms_.data() + (first > 0 ? targets_[first - 1].terms_end : 0);
      for (const Target& target : std::span(targets_).subspan(first, end - first)) {
        const std::span<const Term> own(term, terms_.data() + target.terms_end);
        float* row = to + target.offset;
        int64_t c = from;
        for (; c + 4 * lanes_of<V> <= until; c += 4 * lanes_of<V>) {
          sum_vectors<V, 4>(own, a, b, row, adds, Columns<V, true>{c});
        }
        for_columns<V>(c, until, [&](auto columns) LOCKSTEP_INLINE_LAMBDA {
          sum_vectors<V, 1>(own, a, b, row, adds, columns);
        });
        term += own.size();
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

  template <class V, int count, class Part>
  LOCKSTEP_INLINE static void sum_vectors(std::span<const Term> terms, const float* a,
                                          const float* b, float* to, bool adds, Part part) {
    constexpr int64_t lanes = lanes_of<V>;
    V sums[count] = {};
    for (const Term& term : terms) {
      const float* a_row = a + term.a;
      const float* b_row = b + term.b;
#pragma GCC unroll 4
      for (int i = 0; i < count; ++i) {
        sums[i] = mul_add(part.of(a_row + i * lanes), part.of(b_row + i * lanes), sums[i]);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) {
      part.set(to + i * lanes, adds ? part.of(to + i * lanes) + sums[i] : sums[i]);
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
    const int64_t pixels = out.pixels();
    ctx.share(out.samples * pixels, taps * out.channels / 4 + 1, [&](Piece piece) {
      for (int64_t n = piece.first / pixels; n * pixels < piece.end; ++n) {
        sums.run(ctx.at(instruction.inputs[0]) + in.offset(n, 0, 0), by_tap,
                 ctx.at(instruction.outputs[0]) + out.offset(n, 0, 0), false,
                 std::max<int64_t>(piece.first - n * pixels, 0),
                 std::min(piece.end - n * pixels, pixels), 0, out.channels);
      }
    });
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
  const PartialSums partial(plan, sizes.x.samples, taps * channels);
  return plan.kernel([=, &instruction](const Context& ctx) {
    const auto add_sample = [&](const PartialSums::Step& step) {
      const int64_t from = step.first_of(channels, max_lanes);
      const int64_t until = step.end_of(channels, max_lanes);
      for (int64_t tap = 0; !step.adds && tap < taps; ++tap) {
        std::fill_n(step.sums + tap * channels + from, until - from, 0.0F);
      }
      sums.run(ctx.at(instruction.inputs[0]) + sizes.x.offset(step.block, 0, 0),
               ctx.at(instruction.inputs[1]) + sizes.y.offset(step.block, 0, 0), step.sums, true, 0,
               sums.targets(), from, until);
    };
    const float* by_tap =
        partial.sum(ctx, sums.terms() * channels / 4, ceil_div(channels, max_lanes), add_sample);
    copy_block({by_tap, 1, channels}, channels, taps, ctx.at(instruction.outputs[0]), taps);
  });
}

bool is_depthwise(const ConvSizes& sizes) {
  const int64_t rows = std::max({sizes.x.pixels(), sizes.y.pixels(), sizes.taps()});
  return sizes.groups == sizes.x.channels && sizes.groups == sizes.y.channels &&
         rows * sizes.groups <= std::numeric_limits<int32_t>::max();
}

}  // namespace

const ConvMethod depthwise_conv = {is_depthwise, sum_over_taps, depthwise_weight_grad};

}  // namespace lockstep::cpu
