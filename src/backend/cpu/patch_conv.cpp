// Any convolution, by im2col: as matrix products with patches, the inputs under each window in the
// order row, column, channel. Patches are gathered for one block of output pixels at a time. Block
// edges depend only on the shapes.

#include <algorithm>

#include "backend/cpu/blocks.hpp"
#include "backend/cpu/conv.hpp"
#include "backend/cpu/gemm.hpp"
#include "backend/cpu/simd.hpp"

namespace lockstep::cpu {
namespace {

// The work of one group. Patches are taken from a padded sample that holds this group alone.
struct Patches {
  ConvSizes sizes;
  int64_t channels;
  int64_t filters;
  MapSizes padded;
  int64_t length;  // of a patch
  int64_t run;     // floats of a patch that are contiguous in the sample too
  int64_t stride;  // between patches; runs are copied as whole vectors, which may reach past them
  int64_t pixels;  // of the output, in all samples
  int64_t block_size;
  bool needs_copy;  // else x itself serves as the padded samples

  ScratchPlan::Part sample_copy;
  ScratchPlan::Part block;
  ScratchPlan::Part product_scratch;

  Patches(const ConvSizes& conv, ScratchPlan& plan)
      : sizes(conv),
        channels(conv.x.channels / conv.groups),
        filters(conv.y.channels / conv.groups),
        padded({1, channels, conv.x.height + 2 * conv.window.rows.padding,
                conv.x.width + 2 * conv.window.columns.padding}),
        length(conv.taps() * channels),
        run(channels * (conv.window.columns.dilation == 1 ? conv.window.columns.size : 1)),
        stride(round_up(length - run + round_up(run, simd_lanes()), simd_lanes())),
        pixels(conv.y.samples * conv.y.pixels()),
        block_size(std::clamp<int64_t>(round_up(ceil_div(3072, stride), 12), 96, 192)),
        needs_copy(padded.sample_floats() != conv.x.sample_floats() || conv.groups > 1 ||
                   run % simd_lanes() != 0),
        sample_copy(plan.take(needs_copy ? padded.sample_floats() + simd_lanes() : 0)),
        block(plan.take(block_size * stride)),
        product_scratch(plan.take(multiply_scratch_floats)) {}

  // Calls visit(offset in x, offset in the padded sample, floats) for a sample's values.
  template <class Visit>
  void for_each_segment(int64_t sample, int64_t group, Visit visit) const {
    const auto [rows, columns] = sizes.window;
    const int64_t step = sizes.groups == 1 ? sizes.x.width : 1;
    for (int64_t h = 0; h < sizes.x.height; ++h) {
      for (int64_t w = 0; w < sizes.x.width; w += step) {
        visit(sizes.x.offset(sample, h, w) + group * channels,
              padded.offset(0, h + rows.padding, w + columns.padding), step * channels);
      }
    }
  }

  // Calls visit(sample, row, first column, columns, offset in the block) for the pixels
  // [first, first + count) of the output.
  template <class Visit>
  void for_each_row(int64_t first, int64_t count, Visit visit) const {
    for (int64_t done = 0; done < count;) {
      const int64_t row = (first + done) / sizes.y.width;
      const int64_t q = (first + done) % sizes.y.width;
      const int64_t columns = std::min(count - done, sizes.y.width - q);
      visit(row / sizes.y.height, row % sizes.y.height, q, columns, done * stride);
      done += columns;
    }
  }

  // Calls visit(offset in the padded sample, offset in the patches) for each run of `count`
  // patches from output row p and column q on. A patch's runs come first to last.
  template <class Visit>
  LOCKSTEP_INLINE void for_each_run(int64_t p, int64_t q, int64_t count, Visit visit) const {
    const auto [rows, columns] = sizes.window;
    const int64_t step = columns.stride * channels;
    const int64_t patch_stride = stride;
    const int64_t taps_in_run = columns.dilation == 1 ? columns.size : 1;
    for (int64_t r = 0; r < rows.size; ++r) {
      for (int64_t s = 0; s < columns.size; s += taps_in_run) {
        const int64_t in_sample = padded.offset(0, p * rows.stride + r * rows.dilation,
                                                q * columns.stride + s * columns.dilation);
        const int64_t in_patch = (r * columns.size + s) * channels;
        for (int64_t i = 0; i < count; ++i) {
          visit(in_sample + i * step, in_patch + i * patch_stride);
        }
      }
    }
  }

  // Blocks must come in order, since a sample is copied when its first pixel is reached.
  void gather(const Context& ctx, const float* x, int64_t group, int64_t first,
              int64_t count) const {
    float* copy = sample_copy.in(ctx);
    if (needs_copy && first == 0) {
      std::fill_n(copy, padded.sample_floats(), 0.0F);
    }
    for_each_row(first, count, [&](int64_t n, int64_t p, int64_t q, int64_t columns, int64_t at) {
      if (needs_copy && p == 0 && q == 0) {
        for_each_segment(n, group, [&](int64_t in_x, int64_t in_copy, int64_t floats) {
          std::copy_n(x + in_x, floats, copy + in_copy);
        });
      }
      const float* sample = needs_copy ? copy : x + sizes.x.offset(n, 0, 0);
      with_simd([=, this, floats = run, patches = block.in(ctx) + at]<class V>() {
        for_each_run(p, q, columns, [=](int64_t from, int64_t to) {
          int64_t i = 0;
          do {
            store(patches + to + i, load<V>(sample + from + i));
            i += lanes_of<V>;
          } while (i < floats);
        });
      });
    });
  }

  // col2im: adds up the block's patches where they overlap.
  void scatter(const Context& ctx, float* dx, int64_t group, int64_t first, int64_t count) const {
    for_each_row(first, count, [&](int64_t n, int64_t p, int64_t q, int64_t columns, int64_t at) {
      float* sample = needs_copy ? sample_copy.in(ctx) : dx + sizes.x.offset(n, 0, 0);
      if (p == 0 && q == 0) {
        std::fill_n(sample, padded.sample_floats(), 0.0F);
      }
      with_simd([=, this, floats = run, patches = block.in(ctx) + at]<class V>() {
        for_each_run(p, q, columns, [=](int64_t to, int64_t from) {
          int64_t i = 0;
          for (; i + lanes_of<V> <= floats; i += lanes_of<V>) {
            store(sample + to + i, load<V>(sample + to + i) + load<V>(patches + from + i));
          }
          for (; i < floats; ++i) {
            sample[to + i] += patches[from + i];
          }
        });
      });
      if (needs_copy && p + 1 == sizes.y.height && q + columns == sizes.y.width) {
        for_each_segment(n, group, [&](int64_t in_x, int64_t in_copy, int64_t floats) {
          std::copy_n(sample + in_copy, floats, dx + in_x);
        });
      }
    });
  }

  // Calls visit(first pixel, pixels, offset in y) for each block.
  template <class Visit>
  void for_each_block(int64_t group, Visit visit) const {
    for (int64_t first = 0; first < pixels; first += block_size) {
      visit(first, std::min(block_size, pixels - first),
            first * sizes.y.channels + group * filters);
    }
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

Kernel multiply_patches(const ConvSizes& sizes, bool forward, const Instruction& instruction,
                        PackedWeights& packed) {
  const PatchWeights weights(sizes, instruction.inputs[1], forward, packed);
  ScratchPlan plan(weights.source.scratch_bytes);
  const Patches patches(sizes, plan);
  const auto run = [=, &instruction](const Context& ctx) {
    const float* copy = weights.source.find(ctx);
    const float* in = ctx.at(instruction.inputs[0]);
    float* out = ctx.at(instruction.outputs[0]);
    float* block = patches.block.in(ctx);
    float* scratch = patches.product_scratch.in(ctx);
    for (int64_t group = 0; group < sizes.groups; ++group) {
      const Panels panels = packed_panels(copy + group * weights.group_floats, weights.depth);
      patches.for_each_block(group, [&](int64_t first, int64_t count, int64_t in_y) {
        if (forward) {
          patches.gather(ctx, in, group, first, count);
          multiply({count, patches.filters, patches.length, out + in_y, sizes.y.channels},
                   {block, patches.stride}, panels, scratch);
        } else {
          multiply({count, patches.length, patches.filters, block, patches.stride},
                   {in + in_y, sizes.y.channels}, panels, scratch);
          patches.scatter(ctx, out, group, first, count);
        }
      });
    }
  };
  return {run, plan.bytes()};
}

Kernel patch_weight_grad(const ConvSizes& sizes, const Instruction& instruction) {
  ScratchPlan plan;
  const Patches patches(sizes, plan);
  const auto sums_part = plan.take(patches.length * patches.filters);
  const auto run = [=, &instruction](const Context& ctx) {
    const float* dy = ctx.at(instruction.inputs[1]);
    const int64_t filters = patches.filters;
    float* sums = sums_part.in(ctx);  // {patch, filters}
    for (int64_t group = 0; group < sizes.groups; ++group) {
      patches.for_each_block(group, [&](int64_t first, int64_t count, int64_t in_y) {
        patches.gather(ctx, ctx.at(instruction.inputs[0]), group, first, count);
        multiply({patches.length, filters, count, sums, filters, first > 0},
                 {patches.block.in(ctx), 1, patches.stride}, Matrix{dy + in_y, sizes.y.channels},
                 patches.product_scratch.in(ctx));
      });
      float* gradient = ctx.at(instruction.outputs[0]) + group * filters * patches.length;
      for (int64_t c = 0; c < patches.channels; ++c) {
        for (int64_t filter = 0; filter < filters; ++filter) {
          for (int64_t tap = 0; tap < sizes.taps(); ++tap) {
            gradient[filter * patches.length + c * sizes.taps() + tap] =
                sums[(tap * patches.channels + c) * filters + filter];
          }
        }
      }
    }
  };
  return {run, plan.bytes()};
}

}  // namespace

const ConvMethod patch_conv = {[](const ConvSizes& /*sizes*/) { return true; }, multiply_patches,
                               patch_weight_grad};

}  // namespace lockstep::cpu
