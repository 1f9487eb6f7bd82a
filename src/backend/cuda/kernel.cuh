#pragma once

// What all kernels share. Every block has the same size, grids have one dimension (the only one
// that reaches past 65,535), and positions in tensors are 64-bit.

#include <cuda_runtime.h>

#include <cstdint>

#include "backend/cuda/arrays.hpp"
#include "backend/cuda/calls.hpp"
#include "backend/cuda/halves.hpp"
#include "lockstep/graph/ops/elementwise.hpp"

// Asking for only two blocks on an SM keeps ptxas from spilling registers to fit in more.
#define KERNEL __global__ __launch_bounds__(block_threads, 2) void

namespace lockstep::cuda {

inline constexpr int block_threads = 256;
inline constexpr int warp_threads = 32;

template <class... Parameters, class... Arguments>
void launch_blocks(void (*kernel)(Parameters...), cudaStream_t stream, int64_t blocks,
                   const Arguments&... arguments) {
  if (blocks == 0) {
    return;
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(block_threads);
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

// For a kernel whose first parameter is its number of threads; the last block may have more.
template <class... Parameters, class... Arguments>
void launch_threads(void (*kernel)(int64_t, Parameters...), cudaStream_t stream, int64_t threads,
                    const Arguments&... arguments) {
  launch_blocks(kernel, stream, ceil_div(threads, block_threads), threads, arguments...);
}

__device__ inline int64_t thread_index() {
  return int64_t{blockIdx.x} * block_threads + threadIdx.x;
}

// Neighbouring values that are loaded or stored by one instruction, as a float4 is.
template <int Width, class T = float>
struct alignas(Width * sizeof(T)) Pack {
  T values[Width];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

inline constexpr int wide = 4;

// Tensors start aligned, so rows of this length can be read in packs of this width.
inline int width_for(int64_t row_length) {
  return row_length % wide == 0 ? wide : 1;
}

// The instance of a kernel template for a width that width_for() gave.
#define FOR_WIDTH(kernel, width) ((width) == wide ? kernel<wide> : kernel<1>)
// Launches such a kernel on a Rows or a Tiling, which is also the kernel's first argument.
#define LAUNCH_ON(kernel, stream, grid, ...) \
  launch_blocks(FOR_WIDTH(kernel, (grid).width), stream, (grid).blocks(), grid, __VA_ARGS__)

template <int Width, class T>
__device__ Pack<Width, T> load(const Array<T>& from, int64_t at) {
  return *reinterpret_cast<const Pack<Width, T>*>(from.at(at, Width));
}

template <int Width, class T>
__device__ void store(const Array<T>& to, int64_t at, const Pack<Width, T>& pack) {
  *reinterpret_cast<Pack<Width, T>*>(to.at(at, Width)) = pack;
}

template <int Width>
__device__ Pack<Width> load(const AnyArray& from, int64_t at) {
  if (from.dtype == DType::f32) {
    return load<Width>(from.as<float>(), at);
  }
  const Pack<Width, uint16_t> bits = load<Width>(from.as<uint16_t>(), at);
  Pack<Width> pack;
  for (int i = 0; i < Width; ++i) {
    pack[i] = from_bits(from.dtype, bits[i]);
  }
  return pack;
}

template <int Width>
__device__ void store(const AnyArray& to, int64_t at, const Pack<Width>& pack) {
  if (to.dtype == DType::f32) {
    store(to.as<float>(), at, pack);
    return;
  }
  Pack<Width, uint16_t> bits;
  for (int i = 0; i < Width; ++i) {
    bits[i] = to_bits(to.dtype, pack[i]);
  }
  store(to.as<uint16_t>(), at, bits);
}

__device__ inline float load_one(const AnyArray& from, int64_t at) {
  return load<1>(from, at)[0];
}

__device__ inline void store_one(const AnyArray& to, int64_t at, float value) {
  store<1>(to, at, {{value}});
}

// These two take every dtype, and convert to and from T: float or int64_t.
template <class T>
__device__ T load_as(const AnyArray& from, int64_t at) {
  switch (from.dtype) {
    case DType::boolean:
    case DType::u8:
      return from.as<uint8_t>()[at];
    case DType::i32:
      return static_cast<T>(from.as<int32_t>()[at]);
    case DType::i64:
      return static_cast<T>(from.as<int64_t>()[at]);
    default:
      return cast_to<T>(load_one(from, at));
  }
}

template <class T>
__device__ void store_from(const AnyArray& to, int64_t at, T value) {
  switch (to.dtype) {
    case DType::boolean:
      to.as<bool>()[at] = cast_to<bool>(value);
      break;
    case DType::u8:
      to.as<uint8_t>()[at] = cast_to<uint8_t>(value);
      break;
    case DType::i32:
      to.as<int32_t>()[at] = cast_to<int32_t>(value);
      break;
    case DType::i64:
      to.as<int64_t>()[at] = cast_to<int64_t>(value);
      break;
    default:
      store_one(to, at, cast_to<float>(value));
  }
}

template <int Width>
__device__ Pack<Width> operator+(const Pack<Width>& a, const Pack<Width>& b) {
  Pack<Width> sum;
  for (int i = 0; i < Width; ++i) {
    sum[i] = a[i] + b[i];
  }
  return sum;
}

// Combines the values of the threads whose numbers are equal modulo `lanes`, a power of two, and
// gives each its result. Every thread of the block must call it. The tree is fixed by the thread
// numbers, so timing cannot change the order.
template <class T, class Combine>
__device__ T reduce_block(const T& value, Combine combine, unsigned lanes = 1) {
  __shared__ T tree[block_threads];
  tree[threadIdx.x] = value;
  __syncthreads();
  for (unsigned half = block_threads / 2; half >= lanes; half /= 2) {
    if (threadIdx.x < half) {
      tree[threadIdx.x] = combine(tree[threadIdx.x], tree[threadIdx.x + half]);
    }
    __syncthreads();
  }
  const T result = tree[threadIdx.x % lanes];
  __syncthreads();  // before another call fills the tree again
  return result;
}

struct Plus {
  template <class T>
  __device__ T operator()(const T& a, const T& b) const {
    return a + b;
  }
};

}  // namespace lockstep::cuda
