#pragma once

// Reductions down the columns of {outer, rows, columns}. A block takes a tile: some columns of a
// chunk of rows. Sums go through a thread's rows in order, then the block's tree, then the chunks
// likewise. Tiles depend only on the shape, so neither timing nor the GPU changes the order.

#include <algorithm>
#include <bit>

#include "backend/cuda/accumulate.cuh"

namespace lockstep::cuda {

// Two sums that are taken together. With double, a sum of squares can give a variance.
struct Pair {
  double first;
  double second;

  __device__ Pair operator+(const Pair& other) const {
    return {first + other.first, second + other.second};
  }
};

template <int Width>
struct Pairs {
  Pair of[Width];

  __device__ Pairs operator+(const Pairs& other) const {
    Pairs sum;
    for (int i = 0; i < Width; ++i) {
      sum.of[i] = of[i] + other.of[i];
    }
    return sum;
  }
};

struct Tiling {
  int64_t outer;
  int64_t rows;
  int64_t columns;
  int width;       // columns for each thread
  int lanes;       // threads side by side
  int64_t across;  // tiles side by side
  int64_t chunks;  // tiles one below the other

  int64_t blocks() const { return outer * chunks * across; }
  // One Pair for each chunk and column.
  Operand take_partials(Setup& setup) const {
    return setup.scratch_for<Pair>(chunks == 1 ? 0 : outer * chunks * columns);
  }
};

inline Tiling one_chunk(int64_t outer, int64_t rows, int64_t columns, int width, int max_lanes) {
  const auto packs = static_cast<uint64_t>(columns / width);
  const auto lanes = static_cast<int>(std::min<uint64_t>(std::bit_ceil(packs), max_lanes));
  return {outer, rows, columns, width, lanes, ceil_div(columns / width, lanes), 1};
}

// Enough blocks to fill a large GPU, while a thread still has rows enough to be worth its tree.
inline Tiling tile_columns(int64_t outer, int64_t rows, int64_t columns) {
  constexpr int64_t enough_blocks = 1024;
  constexpr int64_t min_rows_per_thread = 8;
  Tiling tiling = one_chunk(outer, rows, columns, width_for(columns), warp_threads);
  tiling.chunks = std::min(ceil_div(enough_blocks, tiling.blocks()),
                           ceil_div(rows, block_threads / tiling.lanes * min_rows_per_thread));
  return tiling;
}

// One thread's part of its block's tile: the elements first, first + step, ... before end.
struct Slice {
  int64_t outer;
  int64_t chunk;
  int64_t column;
  bool idle;  // past the last column; it then has no elements, and column 0
  int64_t first;
  int64_t step;
  int64_t end;

  __device__ explicit Slice(const Tiling& tiling) {
    outer = blockIdx.x / tiling.across / tiling.chunks;
    chunk = blockIdx.x / tiling.across % tiling.chunks;
    column =
        (blockIdx.x % tiling.across * tiling.lanes + threadIdx.x % tiling.lanes) * tiling.width;
    idle = column >= tiling.columns;
    column = idle ? 0 : column;
    const int64_t top = outer * tiling.rows + tiling.rows * chunk / tiling.chunks;
    const int64_t bottom = outer * tiling.rows + tiling.rows * (chunk + 1) / tiling.chunks;
    first = (top + threadIdx.x / tiling.lanes) * tiling.columns + column;
    step = block_threads / tiling.lanes * tiling.columns;
    end = idle ? 0 : bottom * tiling.columns;
  }
};

// Ends a summing kernel. finish(place in {outer, columns}, sums) is called here if there is one
// chunk, and else by finish_chunks().
template <int Width, class Finish>
__device__ void reduce_tile(const Tiling& tiling, const Slice& slice, const Pairs<Width>& own,
                            const Array<Pair>& partials, const Finish& finish) {
  const Pairs<Width> sums = reduce_block(own, Plus{}, tiling.lanes);
  if (slice.idle || static_cast<int>(threadIdx.x) >= tiling.lanes) {
    return;
  }
  const int64_t place = (slice.outer * tiling.chunks + slice.chunk) * tiling.columns + slice.column;
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    if (tiling.chunks == 1) {
      finish(place + i, sums.of[i]);
    } else {
      partials[place + i] = sums.of[i];
    }
  }
}

// The `finish` of a norm's backward pass.
struct WeightAndBias {
  SmallResult weight;
  SmallResult bias;

  __device__ void operator()(int64_t channel, Pair sums) const {
    weight.write(channel, sums.first);
    bias.write(channel, sums.second);
  }
};

template <class Finish>
KERNEL sum_partials(Tiling tiling, Array<Pair> partials, Finish finish) {
  const Slice slice(tiling);
  Pairs<1> sums = {};
  for (int64_t at = slice.first; at < slice.end; at += slice.step) {
    sums.of[0] = sums.of[0] + partials[at];
  }
  reduce_tile(tiling, slice, sums, partials, finish);
}

template <class Finish>
void finish_chunks(cudaStream_t stream, const Tiling& tiling, const Array<Pair>& partials,
                   const Finish& finish) {
  constexpr int lanes = 4;  // few, so that many threads share the chunks of a column
  if (tiling.chunks > 1) {
    const Tiling second = one_chunk(tiling.outer, tiling.chunks, tiling.columns, 1, lanes);
    launch_blocks(sum_partials<Finish>, stream, second.blocks(), second, partials, finish);
  }
}

}  // namespace lockstep::cuda
