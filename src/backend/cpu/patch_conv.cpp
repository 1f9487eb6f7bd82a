// Any convolution, by im2col: as matrix products with patches, the inputs under each window in the
// order row, column, channel. Patches are gathered for one block of output pixels at a time. Block
// edges depend only on the shapes.

#include <algorithm>

#include "backend/cpu/blocks.hpp"
#include "backend/cpu/conv.hpp"
#include "backend/cpu/gemm.hpp"
#include "backend/cpu/partial_sums.hpp"
#include "backend/cpu/simd.hpp"

namespace lockstep::cpu {
namespace {

// The work of one group. Patches are taken from padded maps that hold this group alone.
struct Patches {
  ConvSizes sizes;
  int64_t channels;
  int64_t filters;
  MapSizes padded;
  int64_t length;  // of a patch
  int64_t run;     // floats of a patch that are contiguous in the maps too
  int64_t stride;  // between patches; runs are copied as whole vectors, which may reach past them
  int64_t pixels;  // of the output, in all samples
  int64_t block_size;
  bool needs_copy;  // else x itself serves as the padded maps

  ScratchPlan::Part copy;
  ScratchPlan::ThreadPart product_scratch;
  ScratchPlan::ThreadPart block;

  Patches(const ConvSizes& conv, ScratchPlan& plan)
      : sizes(conv),
        channels(conv.x.channels / conv.groups),
        filters(conv.y.channels / conv.groups),
        padded({conv.x.samples, channels, conv.x.height + 2 * conv.window.rows.padding,
                conv.x.width + 2 * conv.window.columns.padding}),
        length(conv.taps() * channels),
        run(channels * (conv.window.columns.dilation == 1 ? conv.window.columns.size : 1)),
        stride(round_up(length - run + round_up(run, simd_lanes()), simd_lanes())),
        pixels(conv.y.samples * conv.y.pixels()),
        block_size(std::clamp<int64_t>(round_up(ceil_div(3072, length), 12), 96, 192)),
        needs_copy(padded.sample_floats() != conv.x.sample_floats() || conv.groups > 1 ||
                   run % simd_lanes() != 0),
        copy(plan.take(needs_copy ? padded.samples * padded.sample_floats() + max_lanes : 0)),
        product_scratch(plan.take_per_thread(multiply_scratch_floats)),
        block(plan.take_per_thread(block_size * stride)) {}

  int64_t padded_rows() const { return padded.samples * padded.height; }
  int64_t row_floats() const { return padded.width * channels; }
  int64_t pixel_cost() const { return product_cost(length * filters) + length; }
  int64_t in_y(int64_t pixel, int64_t group) const {
    return pixel * sizes.y.channels + group * filters;
  }

  // Calls visit(offset in x, offset in the padded maps, floats) for the values of a padded row.
  template <class Visit>
  void for_each_segment(int64_t row, int64_t group, Visit visit) const {
    const int64_t h = row % padded.height - sizes.window.rows.padding;
    const int64_t step = sizes.groups == 1 ? sizes.x.width : 1;
    for (int64_t w = 0; h >= 0 && h < sizes.x.height && w < sizes.x.width; w += step) {
      visit(sizes.x.offset(row / padded.height, h, w) + group * channels,
            padded.offset(0, row, w + sizes.window.columns.padding), step * channels);
    }
  }

  const float* padded_maps(const Context& ctx, const float* x, int64_t group) const {
    if (!needs_copy) {
      return x;
    }
    float* maps = copy.in(ctx);
    ctx.share(padded_rows(), row_floats(), [&](Piece rows) {
      for (int64_t row = rows.first; row < rows.end; ++row) {
        std::fill_n(maps + row * row_floats(), row_floats(), 0.0F);
        for_each_segment(row, group, [&](int64_t in_x, int64_t in_maps, int64_t floats) {
          std::copy_n(x + in_x, floats, maps + in_maps);
        });
      }
    });
    return maps;
  }

  // Calls visit(offset in the padded maps, offset in the block) for each run of the patches of the
  // output's pixels [first, first + count).
  //
  // A gather needs a patch's runs first to last, since each may reach past its end. A scatter takes
  // them last to first, so that each value of the maps meets the patches in the order of their
  // pixels, wherever the blocks are cut.
  template <bool scatters, class Visit>
  LOCKSTEP_INLINE void for_each_run(int64_t first, int64_t count, Visit visit) const {
    const auto [rows, columns] = sizes.window;
    const int64_t step = columns.stride * channels;
    const int64_t patch_stride = stride;
    const int64_t runs_across = columns.dilation == 1 ? 1 : columns.size;
    int64_t n = first / sizes.y.pixels();
    int64_t p = first % sizes.y.pixels() / sizes.y.width;
    for (int64_t done = 0, q = first % sizes.y.width; done < count; q = 0) {
      const int64_t in_row = std::min(count - done, sizes.y.width - q);
      for (int64_t r = 0; r < rows.size; ++r) {
        for (int64_t across = 0; across < runs_across; ++across) {
          const int64_t s = scatters ? runs_across - 1 - across : across;
          const int64_t in_maps = padded.offset(n, p * rows.stride + r * rows.dilation,
                                                q * columns.stride + s * columns.dilation);
          const int64_t in_block = done * patch_stride + (r * columns.size + s) * channels;
          for (int64_t i = 0; i < in_row; ++i) {
            visit(in_maps + i * step, in_block + i * patch_stride);
          }
        }
      }
      done += in_row;
      if (++p == sizes.y.height) {
        p = 0;
        ++n;
      }
    }
  }

  void gather(const float* maps, int64_t first, int64_t count, float* patches) const {
    with_simd([=, this, floats = run]<class V>() {
      for_each_run<false>(first, count, [=](int64_t from, int64_t to) {
        int64_t i = 0;
        do {
          store(patches + to + i, load<V>(maps + from + i));
          i += lanes_of<V>;
        } while (i < floats);
      });
    });
  }

  // col2im: adds the patches to those values of the maps that lie in the padded `rows`.
  void scatter(const float* patches, int64_t first, int64_t count, Piece rows, float* maps) const {
    with_simd([=, this, floats = run, low = rows.first * row_floats(),
               high = rows.end * row_floats()]<class V>() {
      for_each_run<true>(first, count, [=](int64_t to, int64_t from) {
        if (to < low || to >= high) {
          return;
        }
        int64_t i = 0;
        for (; i + lanes_of<V> <= floats; i += lanes_of<V>) {
          store(maps + to + i, load<V>(maps + to + i) + load<V>(patches + from + i));
        }
        for (; i < floats; ++i) {
          maps[to + i] += patches[from + i];
        }
      });
    });
  }

  // The output's pixels whose windows reach into the padded `rows`.
  std::pair<int64_t, int64_t> pixels_over(Piece rows) const {
    const WindowDim window = sizes.window.rows;
    const auto windows_before = [&](int64_t row, int64_t h) {
      const int64_t p = std::min(ceil_div(std::max<int64_t>(h, 0), window.stride), sizes.y.height);
      return (row / padded.height * sizes.y.height + p) * sizes.y.width;
    };
    const int64_t last_tap = (window.size - 1) * window.dilation;
    return {windows_before(rows.first, rows.first % padded.height - last_tap),
            windows_before(rows.end, rows.end % padded.height)};
  }
};

// Each group's panels: of a matrix {filters, patch} or, going forward, of its transpose.
struct PatchWeights {
  int64_t depth;
  int64_t group_floats;
  PackedWeights::Source source;

  PatchWeights(const ConvSizes& sizes, const Operand& weights, bool forward,
               PackedWeights& packed) {
    const int64_t filters = weights.shape[0] / sizes.groups;
    const int64_t channels = weights.shape[1];
    const int64_t taps = sizes.taps();
    const int64_t length = channels * taps;
    const int64_t k = forward ? length : filters;
    const int64_t n = forward ? filters : length;
    const auto pack = [=, groups = sizes.groups](const float* plain, float* copy, int /*part*/) {
      std::vector<float> rows(filters * length);
      const Matrix matrix = {rows.data(), length};
      for (int64_t group = 0; group < groups; ++group) {
        for (int64_t filter = 0; filter < filters; ++filter) {
          copy_block({plain + (group * filters + filter) * length, 1, taps}, taps, channels,
                     &rows[filter * length], channels);
        }
        pack_panels(forward ? matrix.transposed() : matrix, k, n,
                    copy + group * packed_floats(k, n));
      }
    };
    depth = k;
    group_floats = packed_floats(k, n);
    const std::string layout = forward ? "patches by filters " : "filters by patches ";
    source = packed.add(weights, layout + std::to_string(sizes.groups), sizes.groups * group_floats,
                        pack);
  }
};

void convolve_patches(const Patches& patches, const Context& ctx, int64_t group, const float* x,
                      Panels weights, float* y) {
  const float* maps = patches.padded_maps(ctx, x, group);
  // Whole blocks, unless that would leave a thread without one.
  const int64_t size =
      std::min(patches.block_size, round_up(ceil_div(patches.pixels, ctx.team.size), 6));
  ctx.share(ceil_div(patches.pixels, size), size * patches.pixel_cost(), [&](Piece blocks) {
    float* block = patches.block.in(blocks.scratch);
    for (int64_t first = blocks.first * size; first < blocks.end * size; first += size) {
      const int64_t count = std::min(size, patches.pixels - first);
      patches.gather(maps, first, count, block);
      multiply({count, patches.filters, patches.length, y + patches.in_y(first, group),
                patches.sizes.y.channels},
               {block, patches.stride}, weights, patches.product_scratch.in(blocks.scratch));
    }
  });
}

// A thread owns rows of dx. The patches that reach across their edge are computed on both sides.
void spread_patches(const Patches& patches, const Context& ctx, int64_t group, const float* dy,
                    Panels weights, float* dx) {
  float* maps = patches.needs_copy ? patches.copy.in(ctx) : dx;
  const int64_t all_rows = patches.padded_rows();
  const int64_t bands = std::min<int64_t>(all_rows, ctx.team.size);
  ctx.share(bands, patches.pixels * patches.pixel_cost() / bands, [&](Piece piece) {
    const Piece rows = {piece.first * all_rows / bands, piece.end * all_rows / bands};
    float* block = patches.block.in(piece.scratch);
    std::fill_n(maps + rows.first * patches.row_floats(), rows.count() * patches.row_floats(), 0.F);
    const auto [start, end] = patches.pixels_over(rows);
    for (int64_t first = start; first < end; first += patches.block_size) {
      const int64_t count = std::min(patches.block_size, end - first);
      multiply({count, patches.length, patches.filters, block, patches.stride},
               {dy + patches.in_y(first, group), patches.sizes.y.channels}, weights,
               patches.product_scratch.in(piece.scratch));
      patches.scatter(block, first, count, rows, maps);
    }
    for (int64_t row = rows.first; patches.needs_copy && row < rows.end; ++row) {
      patches.for_each_segment(row, group, [&](int64_t in_x, int64_t in_maps, int64_t floats) {
        std::copy_n(maps + in_maps, floats, dx + in_x);
      });
    }
  });
}

Kernel multiply_patches(const ConvSizes& sizes, bool forward, const Instruction& instruction,
                        PackedWeights& packed) {
  const PatchWeights weights(sizes, instruction.inputs[1], forward, packed);
  ScratchPlan plan(weights.source.scratch_bytes);
  const Patches patches(sizes, plan);
  return plan.kernel([=, &instruction](const Context& ctx) {
    const float* copy = weights.source.find(ctx);
    for (int64_t group = 0; group < sizes.groups; ++group) {
      (forward ? convolve_patches : spread_patches)(
          patches, ctx, group, ctx.at(instruction.inputs[0]),
          packed_panels(copy + group * weights.group_floats, weights.depth),
          ctx.at(instruction.outputs[0]));
    }
  });
}

// From {taps, channels, filters} to {filters, channels, taps}, a cache line of filters at a time.
void write_filters(const Patches& patches, const Context& ctx, const float* sums, float* gradient) {
  constexpr int64_t band = 16;
  const int64_t length = patches.length;
  const int64_t taps = patches.sizes.taps();
  ctx.share(ceil_div(patches.filters, band), 4 * band * length, [&](Piece bands) {
    float* rows = patches.block.in(bands.scratch);
    for (int64_t first = bands.first * band; first < bands.end * band; first += band) {
      const int64_t count = std::min(band, patches.filters - first);
      copy_block({sums + first, 1, patches.filters}, count, length, rows, length);
      for (int64_t i = 0; i < count; ++i) {
        copy_block({rows + i * length, 1, patches.channels}, patches.channels, taps,
                   gradient + (first + i) * length, taps);
      }
    }
  });
}

Kernel patch_weight_grad(const ConvSizes& sizes, const Instruction& instruction) {
  ScratchPlan plan;
  const Patches patches(sizes, plan);
  const int64_t filters = patches.filters;
  const PartialSums partial(plan, ceil_div(patches.pixels, patches.block_size),
                            patches.length * filters);
  return plan.kernel([=, &instruction](const Context& ctx) {
    for (int64_t group = 0; group < sizes.groups; ++group) {
      const float* maps = patches.padded_maps(ctx, ctx.at(instruction.inputs[0]), group);
      const auto add_block = [&](const PartialSums::Step& step) {
        const int64_t first = step.block * patches.block_size;
        const int64_t count = std::min(patches.block_size, patches.pixels - first);
        const int64_t filter = step.first_of(filters, widest_panel);
        const int64_t own = step.end_of(filters, widest_panel) - filter;
        float* block = patches.block.in(step.scratch);
        patches.gather(maps, first, count, block);
        const float* dy = ctx.at(instruction.inputs[1]) + patches.in_y(first, group) + filter;
        multiply({patches.length, own, count, step.sums + filter, filters, step.adds},
                 {block, 1, patches.stride}, Matrix{dy, sizes.y.channels},
                 patches.product_scratch.in(step.scratch));
      };
      const float* sums = partial.sum(ctx, patches.block_size * patches.pixel_cost(),
                                      ceil_div(filters, widest_panel), add_block);
      write_filters(patches, ctx, sums,
                    ctx.at(instruction.outputs[0]) + group * filters * patches.length);
    }
  });
}

}  // namespace

const ConvMethod patch_conv = {[](const ConvSizes& /*sizes*/) { return true; }, multiply_patches,
                               patch_weight_grad};

}  // namespace lockstep::cpu
