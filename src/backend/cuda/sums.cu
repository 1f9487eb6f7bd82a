// Sums along axes, and the taps' summaries.

#include "backend/cuda/columns.cuh"
#include "backend/cuda/rows.cuh"
#include "backend/cuda/sinks.cuh"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cuda {
namespace {

struct WriteSum {
  SmallResult y;

  __device__ void operator()(int64_t place, Pair sums) const { y.write(place, sums.first); }
};

template <int Width>
KERNEL sum_columns(Tiling tiling, Floats x, Array<Pair> partials, WriteSum finish) {
  const Share share(tiling);
  Pairs<Width> sums = {};
  for (int64_t at = share.first; at < share.end; at += share.step) {
    const Pack<Width> values = load<Width>(x, at);
    for (int i = 0; i < Width; ++i) {
      sums.of[i].first += values[i];
    }
  }
  deliver(tiling, share, sums, partials, finish);
}

template <int Width>
KERNEL sum_rows(Rows rows, Floats x, SmallResult y) {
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
KERNEL sum_integers(int64_t count, int64_t summed, int64_t inner, Floats x, Floats y) {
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
  float least;
  float most;

  __device__ static Summary of_nothing() { return {0, INFINITY, -INFINITY}; }

  __device__ Summary operator+(const Summary& other) const {
    return {sum + other.sum, fminf(least, other.least), fmaxf(most, other.most)};
  }

  __device__ void write(const Floats& y, int64_t count) const {
    const auto elements = static_cast<double>(count);
    store<4>(y, 0, {{static_cast<float>(sum / elements), least, most, static_cast<float>(count)}});
  }
};

// The elements that a tap reads.
struct Tapped {
  Floats x;
  int64_t count;
  int64_t channels;
  int64_t channel_stride;
  int64_t sample_size;
  int64_t centre;  // the place of a sample's first centre element; negative to read everything
  float epsilon;
  Floats weight;  // empty unless x is to be normalised
  Floats bias;
  Floats mean;
  Floats variance;

  __device__ float operator[](int64_t i) const {
    const int64_t at =
        centre < 0 ? i : i / channels * sample_size + centre + i % channels * channel_stride;
    const float value = load_one(x, at);
    if (weight.data == nullptr) {
      return value;
    }
    const int64_t c = at / channel_stride % channels;
    const float scale = load_one(weight, c) * inverse_deviation(load_one(variance, c), epsilon);
    return normalised(value, load_one(mean, c), scale, load_one(bias, c));
  }
};

constexpr int64_t max_tap_blocks = 1024;
constexpr int64_t min_per_tap_block = 16 * block_threads;

// The grid depends on the count alone, which fixes each thread's elements and so the order.
KERNEL summarise(Tapped tapped, Array<Summary> parts, Floats y) {
  Summary own = Summary::of_nothing();
  for (int64_t i = thread_index(); i < tapped.count; i += int64_t{gridDim.x} * block_threads) {
    const float value = tapped[i];
    own = own + Summary{value, value, value};
  }
  const Summary all = reduce_block(own, Plus{});
  if (threadIdx.x == 0 && gridDim.x == 1) {
    all.write(y, tapped.count);
  } else if (threadIdx.x == 0) {
    parts[blockIdx.x] = all;
  }
}

KERNEL join_summaries(int64_t part_count, int64_t count, Array<Summary> parts, Floats y) {
  Summary own = Summary::of_nothing();
  for (int64_t i = threadIdx.x; i < part_count; i += block_threads) {
    own = own + parts[i];
  }
  const Summary all = reduce_block(own, Plus{});
  if (threadIdx.x == 0) {
    all.write(y, count);
  }
}

Tapped tapped_by(const ActivationStats& op, const Call& call) {
  const Operand& x = call.instruction.inputs[0];
  const bool is_map = x.shape.size() == 4;
  const int64_t channels = x.shape.size() > 1 ? x.shape[1] : 1;
  const int64_t pixels = is_map ? x.shape[2] * x.shape[3] : 1;
  const bool channels_last = x.format() == MemoryFormat::channels_last;
  Tapped tapped = {.x = call.in(0),
                   .count = x.size(),
                   .channels = channels,
                   .channel_stride = channels_last ? 1 : pixels,
                   .sample_size = channels * pixels,
                   .centre = -1,
                   .epsilon = op.epsilon,
                   .weight = call.in(1),
                   .bias = call.in(2),
                   .mean = call.in(3),
                   .variance = call.in(4)};
  if (is_map && call.stats == StatsScope::centre) {
    tapped.count = x.shape[0] * channels;
    tapped.centre = (x.shape[2] / 2 * x.shape[3] + x.shape[3] / 2) * (channels_last ? channels : 1);
  }
  return tapped;
}

}  // namespace

template <>
Task prepare(const Sum& op, Preparation& at) {
  constexpr int64_t max_for_one_block = 1 << 16;
  const auto extents = op.extents(at.in(0).shape);
  if (!is_float(at.in(0).dtype)) {
    return {[=](const Call& call) {
      launch_threads(sum_integers, call.stream, extents[0] * extents[2], extents[1], extents[2],
                     call.in(0), call.out(0));
    }};
  }
  const std::optional<AddGradient> add = at.epilogue<AddGradient>(0);
  if (extents[2] == 1 && extents[1] <= max_for_one_block) {
    const Rows rows = last_axis_rows({extents[0], extents[1]});
    return {[=](const Call& call) {
      launch_blocks(FOR_WIDTH(sum_rows, rows.width), call.stream, rows.blocks(), rows, call.in(0),
                    SmallResult(call, 0, add));
    }};
  }
  const Tiling tiling = tile_columns(extents[0], extents[1], extents[2]);
  return {[=, scratch = tiling.take_partials(at)](const Call& call) {
    const Array<Pair> partials = call.floats(scratch).as<Pair>();
    const WriteSum finish = {SmallResult(call, 0, add)};
    launch_blocks(FOR_WIDTH(sum_columns, tiling.width), call.stream, tiling.blocks(), tiling,
                  call.in(0), partials, finish);
    finish_chunks(call.stream, tiling, partials, finish);
  }};
}

template <>
Task prepare(const ActivationStats& op, Preparation& at) {
  return {[op, scratch = at.scratch_for<Summary>(max_tap_blocks)](const Call& call) {
    if (call.stats == StatsScope::off) {
      return;
    }
    const Tapped tapped = tapped_by(op, call);
    const Array<Summary> parts = call.floats(scratch).as<Summary>();
    const int64_t blocks = std::min(max_tap_blocks, ceil_div(tapped.count, min_per_tap_block));
    launch_blocks(summarise, call.stream, blocks, tapped, parts, call.out(0));
    if (blocks > 1) {
      launch_blocks(join_summaries, call.stream, 1, blocks, tapped.count, parts, call.out(0));
    }
  }};
}

}  // namespace lockstep::cuda
