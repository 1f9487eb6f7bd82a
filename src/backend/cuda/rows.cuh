#pragma once

// Reductions along the rows of {rows, columns}. A row is shared by some neighbouring threads: few
// for a short one, a block for a long one. A sum goes through a thread's columns in order, then a
// tree of the threads. Both follow from the row's length alone.

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

#include "backend/cuda/kernel.cuh"

namespace lockstep::cuda {

struct Rows {
  int64_t rows;
  int64_t columns;
  int width;  // columns that a thread takes at once
  int lanes;  // threads for each row: up to a warp, or a block

  int64_t blocks() const { return ceil_div(rows, block_threads / lanes); }
};

inline Rows split_rows(int64_t rows, int64_t columns, int width) {
  constexpr int64_t columns_per_thread = 16;
  constexpr int64_t max_for_a_warp = 2048;
  const auto wanted = std::bit_ceil(static_cast<uint64_t>(ceil_div(columns, columns_per_thread)));
  const auto in_warp = static_cast<int>(std::min<uint64_t>(wanted, warp_threads));
  return {rows, columns, width, columns > max_for_a_warp ? block_threads : in_warp};
}

inline Rows last_axis_rows(const Shape& shape) {
  return split_rows(element_count(shape) / shape.back(), shape.back(), width_for(shape.back()));
}

template <class T>
__device__ T from_other_lane(const T& value, int distance) {
  using Word = std::conditional_t<sizeof(T) % 8 == 0, unsigned long long, unsigned>;
  Word words[sizeof(T) / sizeof(Word)];
  memcpy(words, &value, sizeof words);
#pragma unroll
  for (Word& word : words) {
    word = __shfl_xor_sync(0xffffffffU, word, distance);
  }
  T other;
  memcpy(&other, words, sizeof words);
  return other;
}

// Combines the values of `lanes` neighbouring threads, a power of two: a tree within each warp,
// then the warps in order. All of them get the result, so `combine` must be commutative. Every
// thread of the block must call it.
template <class T, class Combine>
__device__ T reduce_lanes(const T& own, int lanes, Combine combine) {
  T value = own;
  for (int distance = (lanes < warp_threads ? lanes : warp_threads) / 2; distance > 0;
       distance /= 2) {
    value = combine(value, from_other_lane(value, distance));
  }
  if (lanes <= warp_threads) {
    return value;
  }
  __shared__ T of_warp[block_threads / warp_threads];
  if (threadIdx.x % warp_threads == 0) {
    of_warp[threadIdx.x / warp_threads] = value;
  }
  __syncthreads();
  const int first_warp = static_cast<int>(threadIdx.x & ~(lanes - 1)) / warp_threads;
  value = of_warp[first_warp];
  for (int warp = 1; warp < lanes / warp_threads; ++warp) {
    value = combine(value, of_warp[first_warp + warp]);
  }
  __syncthreads();  // before another call fills the array again
  return value;
}

// One thread's part of a row: the columns first, first + step, ... before end.
struct Row {
  int lanes;
  bool idle;  // past the last row; it then has no columns, and row 0
  int64_t index;
  int64_t start;  // of the row in the array
  int64_t first;
  int64_t step;
  int64_t end;

  __device__ explicit Row(const Rows& all) : lanes(all.lanes) {
    index = int64_t{blockIdx.x} * (block_threads / lanes) + threadIdx.x / lanes;
    idle = index >= all.rows;
    index = idle ? 0 : index;
    start = index * all.columns;
    first = int64_t{threadIdx.x % lanes} * all.width;
    step = int64_t{lanes} * all.width;
    end = idle ? 0 : all.columns;
  }

  // True for one thread of each row.
  __device__ bool leads() const { return !idle && first == 0; }

  template <class T, class Combine>
  __device__ T reduce(const T& own, Combine combine) const {
    return reduce_lanes(own, lanes, combine);
  }
};

// Ignores a NaN, which then shows in the sum of exponentials.
struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

struct Normaliser {
  float largest;
  float sum;  // of exp(value - largest)
};

// `values(c)` gives the row's pack at column c. Those from `end` on are left out.
template <int Width, class Values>
__device__ Normaliser normaliser_of(const Row& row, int64_t end, const Values& values) {
  float largest = -INFINITY;
  for (int64_t c = row.first; c < end; c += row.step) {
    const Pack<Width> pack = values(c);
    for (int i = 0; i < Width; ++i) {
      largest = Larger{}(largest, pack[i]);
    }
  }
  largest = row.reduce(largest, Larger{});
  float sum = 0;
  for (int64_t c = row.first; c < end; c += row.step) {
    const Pack<Width> pack = values(c);
    for (int i = 0; i < Width; ++i) {
      sum += expf(pack[i] - largest);
    }
  }
  return {largest, row.reduce(sum, Plus{})};
}

struct Peak {
  float value;
  int32_t index;
};

// A tie goes to the lower index, so the order of comparing does not matter.
struct Higher {
  __device__ Peak operator()(const Peak& a, const Peak& b) const {
    return b.value > a.value || (b.value == a.value && b.index < a.index) ? b : a;
  }
};

}  // namespace lockstep::cuda
