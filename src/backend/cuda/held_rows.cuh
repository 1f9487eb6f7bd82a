#pragma once

// Rows of {rows, columns} held in registers. Some neighbouring threads share a row, and each holds
// up to `held_packs` packs of it. A sum goes through a thread's columns in order, then a tree of
// each warp, then the row's warps in order. All follow from the row's length alone.

#include <bit>

#include "backend/cuda/rows.cuh"

namespace lockstep::cuda {

// A layer norm's backward pass needs five registers for each column, and a thread has 128.
inline constexpr int held_packs = 4;

struct HeldRows {
  int64_t rows;
  int columns;
  int width;  // of a pack
  int lanes;  // threads for each row: a power of two, up to a block

  explicit HeldRows(const Shape& shape)
      : rows(element_count(shape) / shape.back()),
        columns(static_cast<int>(shape.back())),
        width(width_for(columns)),
        lanes(static_cast<int>(
            std::bit_ceil(static_cast<uint64_t>(ceil_div(columns / width, held_packs))))) {}

  LOCKSTEP_PORTABLE int rows_per_block() const { return block_threads / lanes; }
  int64_t blocks() const { return ceil_div(rows, rows_per_block()); }
};

// A pack as it lies in memory. load() converts at once, and so waits for each load of 16-bit values
// in turn; with these, a thread's loads are all in flight before it converts the first.
template <int Width>
struct StoredPack {
  Pack<Width, uint32_t> words;

  __device__ void fetch(const AnyArray& from, int64_t at) {
    if (from.dtype == DType::f32) {
      words = load<Width>(from.as<uint32_t>(), at);
    } else if constexpr (Width == 1) {
      words[0] = from.as<uint16_t>()[at];
    } else {
      const Pack<Width / 2, uint32_t> pairs = load<Width / 2>(from.as<uint32_t>(), at / 2);
      for (int i = 0; i < Width / 2; ++i) {
        words[i] = pairs[i];
      }
    }
  }

  __device__ Pack<Width> as_floats(DType dtype) const {
    Pack<Width> pack;
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      const auto bits = static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16));
      pack[i] = dtype == DType::f32 ? same_bits<float>(words[i]) : from_bits(dtype, bits);
    }
    return pack;
  }
};

// One thread's part of a row.
template <int Width>
struct HeldRow {
  int lanes;
  int64_t index;
  int64_t start;  // of the row in the array
  int end;        // 0 past the last row

  // The block's rows start at `first_row`.
  __device__ HeldRow(const HeldRows& all, int64_t first_row)
      : lanes(all.lanes),
        index(first_row + threadIdx.x / lanes),
        start(index * all.columns),
        end(index < all.rows ? all.columns : 0) {}

  __device__ int column(int pack) const {
    return (pack * lanes + static_cast<int>(threadIdx.x & (lanes - 1))) * Width;
  }

  // True for one thread of each row.
  __device__ bool leads() const { return end > 0 && column(0) == 0; }

  // Calls visit(pack number, column) for each of the thread's packs.
  template <class Visit>
  __device__ void for_packs(const Visit& visit) const {
#pragma unroll
    for (int pack = 0; pack < held_packs; ++pack) {
      if (column(pack) < end) {
        visit(pack, column(pack));
      }
    }
  }

  // Does nothing for an empty array.
  __device__ void fetch(const AnyArray& from, StoredPack<Width> (&packs)[held_packs]) const {
    if (from.data != nullptr) {
      for_packs([&](int pack, int at) { packs[pack].fetch(from, start + at); });
    }
  }

  template <class T>
  __device__ T sum(const T& own) const {
    return reduce_lanes(own, lanes, Plus{});
  }
};

}  // namespace lockstep::cuda
