// Sums along axes, and ActivationStats.

#include "backend/cuda/accumulate.cuh"
#include "backend/cuda/columns.cuh"
#include "backend/cuda/padding.hpp"
#include "backend/cuda/rows.cuh"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cuda {
namespace {

struct WriteSum {
  SmallResult y;

  __device__ void operator()(int64_t place, Pair sums) const { y.write(place, sums.first); }
};

template <int Width>
KERNEL sum_columns(Tiling tiling, AnyArray x, Array<Pair> partials, WriteSum finish) {
  const Slice slice(tiling);
  Pairs<Width> sums = {};
  for (int64_t at = slice.first; at < slice.end; at += slice.step) {
    const Pack<Width> values = load<Width>(x, at);
    for (int i = 0; i < Width; ++i) {
      sums.of[i].first += values[i];
    }
  }
  reduce_tile(tiling, slice, sums, partials, finish);
}

template <int Width>
KERNEL sum_rows(Rows rows, AnyArray x, SmallResult y) {
  const Row row(rows);
  double sum = 0;
  for (int64_t c = row.first; c < row.end; c += row.step) {
    const Pack<Width> values = load<Width>(x, row.start + c);
    for (int i = 0; i < Width; ++i) {
      sum += values[i];
    }
  }
  sum = row.reduce(sum, Plus{});
  if (row.leads()) {
    y.write(row.index, sum);
  }
}

// A thread for each result. Unsigned, so that an overflow wraps around.
KERNEL sum_integers(int64_t count, int64_t summed, int64_t inner, AnyArray x, AnyArray y) {
  const int64_t at = thread_index();
  if (at < count) {
    uint64_t sum = 0;
    for (int64_t term = 0; term < summed; ++term) {
      sum += load_as<int64_t>(x, (at / inner * summed + term) * inner + at % inner);
    }
    store_from(y, at, static_cast<int64_t>(sum));
  }
}

struct Summary {
  double sum;
  float min;
  float max;

  __device__ static Summary of_nothing() { return {0, INFINITY, -INFINITY}; }

  __device__ Summary operator+(const Summary& other) const {
    return {sum + other.sum, fminf(min, other.min), fmaxf(max, other.max)};
  }

  __device__ void write(const AnyArray& y, int64_t count) const {
    const auto elements = static_cast<double>(count);
    store<4>(y, 0, {{static_cast<float>(sum / elements), min, max, static_cast<float>(count)}});
  }
};

// The elements that an ActivationStats reads.
struct StatsInput {
  AnyArray x;
  PaddedRows rows;
  int64_t count;
  int64_t channels;
  int64_t channel_stride;
  int64_t sample_size;
  int64_t centre;  // the index of a sample's first centre element; negative to read everything
  float epsilon;
  AnyArray weight;  // empty unless x is to be normalised
  AnyArray bias;
  AnyArray mean;
  AnyArray variance;

  __device__ float operator[](int64_t i) const {
    const int64_t at =
        centre < 0 ? i : i / channels * sample_size + centre + i % channels * channel_stride;
    const float value = load_one(x, rows.offset_of(at));
    if (weight.data == nullptr) {
      return value;
    }
    const int64_t c = at / channel_stride % channels;
    const float scale = load_one(weight, c) * inverse_deviation(load_one(variance, c), epsilon);
    return normalised(value, load_one(mean, c), scale, load_one(bias, c));
  }
};

constexpr int64_t max_stats_blocks = 1024;
constexpr int64_t min_per_stats_block = 16 * block_threads;

// The grid depends on the count alone, which fixes each thread's elements and so the order.
KERNEL summarise(StatsInput input, Array<Summary> parts, AnyArray y) {
  Summary own = Summary::of_nothing();
  for (int64_t i = thread_index(); i < input.count; i += int64_t{gridDim.x} * block_threads) {
    const float value = input[i];
    own = own + Summary{value, value, value};
  }
  const Summary all = reduce_block(own, Plus{});
  if (threadIdx.x == 0 && gridDim.x == 1) {
    all.write(y, input.count);
  } else if (threadIdx.x == 0) {
    parts[blockIdx.x] = all;
  }
}

KERNEL join_summaries(int64_t part_count, int64_t count, Array<Summary> parts, AnyArray y) {
  Summary own = Summary::of_nothing();
  for (int64_t i = threadIdx.x; i < part_count; i += block_threads) {
    own = own + parts[i];
  }
  const Summary all = reduce_block(own, Plus{});
  if (threadIdx.x == 0) {
    all.write(y, count);
  }
}

StatsInput stats_input(const ActivationStats& op, const Context& ctx) {
  const Operand& x = ctx.instruction.inputs[0];
  const bool is_image = x.shape.size() == 4;
  const int64_t channels = x.shape.size() > 1 ? x.shape[1] : 1;
  const int64_t pixels = is_image ? x.shape[2] * x.shape[3] : 1;
  const bool channels_last = x.format() == MemoryFormat::channels_last;
  StatsInput input = {.x = ctx.in(0),
                      .rows = PaddedRows::of(x),
                      .count = x.size(),
                      .channels = channels,
                      .channel_stride = channels_last ? 1 : pixels,
                      .sample_size = channels * pixels,
                      .centre = -1,
                      .epsilon = op.epsilon,
                      .weight = ctx.in(1),
                      .bias = ctx.in(2),
                      .mean = ctx.in(3),
                      .variance = ctx.in(4)};
  if (is_image && ctx.stats == StatsScope::centre) {
    input.count = x.shape[0] * channels;
    input.centre = (x.shape[2] / 2 * x.shape[3] + x.shape[3] / 2) * (channels_last ? channels : 1);
  }
  return input;
}

}  // namespace

template <>
Kernel make_kernel(const Sum& op, Setup& setup) {
  constexpr int64_t max_for_one_block = 1 << 16;
  const auto extents = op.extents(setup.in(0).shape);
  if (!is_float(setup.in(0).dtype)) {
    return {[=](const Context& ctx) {
      launch_threads(sum_integers, ctx.stream, extents[0] * extents[2], extents[1], extents[2],
                     ctx.in(0), ctx.out(0));
    }};
  }
  const std::optional<AddGradient> add = setup.epilogue<AddGradient>(0);
  if (extents[2] == 1 && extents[1] <= max_for_one_block) {
    const Rows rows = last_axis_rows({extents[0], extents[1]});
    return {[=](const Context& ctx) {
      LAUNCH_ON(sum_rows, ctx.stream, rows, ctx.in(0), SmallResult(ctx, 0, add));
    }};
  }
  const Tiling tiling = tile_columns(extents[0], extents[1], extents[2]);
  return {[=, scratch = tiling.take_partials(setup)](const Context& ctx) {
    const Array<Pair> partials = ctx.array(scratch).as<Pair>();
    const WriteSum finish = {SmallResult(ctx, 0, add)};
    LAUNCH_ON(sum_columns, ctx.stream, tiling, ctx.in(0), partials, finish);
    finish_chunks(ctx.stream, tiling, partials, finish);
  }};
}

template <>
Kernel make_kernel(const ActivationStats& op, Setup& setup) {
  return {[op, scratch = setup.scratch_for<Summary>(max_stats_blocks)](const Context& ctx) {
    if (ctx.stats == StatsScope::off) {
      return;
    }
    const StatsInput input = stats_input(op, ctx);
    const Array<Summary> parts = ctx.array(scratch).as<Summary>();
    const int64_t blocks = std::min(max_stats_blocks, ceil_div(input.count, min_per_stats_block));
    launch_blocks(summarise, ctx.stream, blocks, input, parts, ctx.out(0));
    if (blocks > 1) {
      launch_blocks(join_summaries, ctx.stream, 1, blocks, input.count, parts, ctx.out(0));
    }
  }};
}

}  // namespace lockstep::cuda
