#pragma once

// How the batch norm kernels walk channels-last maps, as {rows, channels}. A thread keeps its
// channels and steps down the rows of its block's tile.

#include <algorithm>
#include <type_traits>

#include "backend/cuda/columns.cuh"

namespace lockstep::cuda {

// Moves a thread's channels to and from maps that all have the 16-bit type Half, or by default any
// float type. fetch() is apart from widen() so that a thread can start several loads before it
// waits for the first; a branch on the dtype would make it wait for each.
template <int Width, DType Half = DType::f32>
struct MapAccess {
  static constexpr int width = Width;
  static constexpr bool is_typed = Half != DType::f32;
  // Halves stay in pairs, as they are loaded: splitting them would wait for the load too.
  using Stored = std::conditional_t<is_typed, Pack<(Width + 1) / 2, uint32_t>, Pack<Width>>;

  __device__ static Stored fetch(const AnyArray& from, int64_t at) {
    if constexpr (is_typed) {
      return *reinterpret_cast<const Stored*>(from.as<uint16_t>().at(at, Width));
    } else {
      return load<Width>(from, at);
    }
  }

  __device__ static Pack<Width> widen(const Stored& stored) {
    if constexpr (is_typed) {
      Pack<Width> values;
      for (int i = 0; i < Width; ++i) {
        values[i] = from_bits(Half, static_cast<uint16_t>(stored[i / 2] >> (i % 2 * 16)));
      }
      return values;
    } else {
      return stored;
    }
  }

  __device__ static void put(const AnyArray& to, int64_t at, const Pack<Width>& values) {
    store(AnyArray{to.data, to.bytes, is_typed ? Half : to.dtype}, at, values);
  }

  // The value as put() would leave it in that array.
  __device__ static float rounded(const AnyArray& to, float value) {
    const DType dtype = is_typed ? Half : to.dtype;
    return dtype == DType::f32 ? value : from_bits(dtype, to_bits(dtype, value));
  }
};

// Calls make(access) with the MapAccess for a norm's operands. A thread's channels are those of one
// byte of the ReLU's mask, and 16 bytes of a 16-bit map.
template <class Make>
Kernel with_map_access(const Instruction& instruction, const Make& make) {
  const auto all_maps_are = [&](DType dtype) {
    const auto fits = [&](const Operand& operand) {
      return operand.shape.size() == 1 || operand.dtype == DType::u8 || operand.dtype == dtype;
    };
    return std::ranges::all_of(instruction.inputs, fits) &&
           std::ranges::all_of(instruction.outputs, fits);
  };
  if (BatchNorm::mask_bits(instruction.outputs[0].shape[1]) == 1) {
    return make(MapAccess<1>{});
  }
  if (all_maps_are(DType::bf16)) {
    return make(MapAccess<8, DType::bf16>{});
  }
  return all_maps_are(DType::f16) ? make(MapAccess<8, DType::f16>{}) : make(MapAccess<8>{});
}

// A tile is one cache line of a 16-bit map wide. Wider tiles, or more of them, would add to the
// partial sums, of which each tile writes a row.
inline Tiling tile_maps(const Shape& maps, int width) {
  constexpr int tile_channels = 64;
  constexpr int64_t max_blocks = 528;  // four for each SM of an H100
  constexpr int64_t min_rows_per_thread = 4;
  const int64_t rows = element_count(maps) / maps[1];
  Tiling tiling = one_chunk(1, rows, maps[1], width, tile_channels / width);
  tiling.chunks =
      std::clamp<int64_t>(max_blocks / tiling.across, 1,
                          ceil_div(rows, block_threads / tiling.lanes * min_rows_per_thread));
  return tiling;
}

// Calls use(at, fetch(at)) for a thread's rows in order, with Batch rows' loads in flight.
template <int Batch, class Fetch, class Use>
__device__ void for_each_map_row(const Slice& slice, const Fetch& fetch, const Use& use) {
  for (int64_t at = slice.first; at < slice.end; at += Batch * slice.step) {
    decltype(fetch(at)) rows[Batch] = {};
#pragma unroll
    for (int k = 0; k < Batch; ++k) {
      if (at + k * slice.step < slice.end) {
        rows[k] = fetch(at + k * slice.step);
      }
    }
#pragma unroll
    for (int k = 0; k < Batch; ++k) {
      if (at + k * slice.step < slice.end) {
        use(at + k * slice.step, rows[k]);
      }
    }
  }
}

// A thread's two sums for each of its channels. They are floats, since a GPU converts to double
// slowly, and each covers only a small share of the rows.
template <int Width>
struct ChannelSums {
  Pack<Width> first = {};
  Pack<Width> second = {};
};

// As reduce_tile(): one thread for each channel adds up the block's sums, in order and in double.
template <int Width, class Finish>
__device__ void reduce_channel_sums(const Tiling& tiling, const Slice& slice,
                                    const ChannelSums<Width>& own, const Array<Pair>& partials,
                                    const Finish& finish) {
  __shared__ Pack<Width> firsts[block_threads];
  __shared__ Pack<Width> seconds[block_threads];
  firsts[threadIdx.x] = own.first;
  seconds[threadIdx.x] = own.second;
  __syncthreads();
  const auto place = static_cast<int>(threadIdx.x);
  const int64_t channel = blockIdx.x % tiling.across * tiling.lanes * Width + place;
  if (place >= tiling.lanes * Width || channel >= tiling.columns) {
    return;
  }
  Pair sums = {};
  for (int thread = place / Width; thread < block_threads; thread += tiling.lanes) {
    sums = sums + Pair{firsts[thread][place % Width], seconds[thread][place % Width]};
  }
  if (tiling.chunks == 1) {
    finish(channel, sums);
  } else {
    partials[slice.chunk * tiling.columns + channel] = sums;
  }
}

}  // namespace lockstep::cuda
