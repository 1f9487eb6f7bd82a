#pragma once

// What nvcc gives to device code, for the host compiler; the build puts it in front of each .cu
// file. Float atomics, dynamic shared memory and partial shuffles are left out on purpose.

#include <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <initializer_list>
#include <span>
#include <type_traits>

// Blocks run one after another, so they can take turns with one copy.
#undef __shared__
#define __shared__ static
#define __launch_bounds__(...)
#define __CUDA_ARCH_LIST__ 750, 900
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __CUDACC_VER_BUILD__ 88
#define KERNEL_ASSERT(condition) ((condition) ? void() : __builtin_trap())
#define cudaLaunchKernelEx cuda_double::launch_kernel

inline uint3 threadIdx;
inline uint3 blockIdx;
inline dim3 blockDim;
inline dim3 gridDim;

namespace cuda_double {

using ArgumentBytes = std::span<const std::byte>;

cudaError_t launch_threads(const cudaLaunchConfig_t& config,
                           std::initializer_list<ArgumentBytes> arguments,
                           const std::function<void()>& thread);
void wait_for_block(int line);
uint64_t swap_with_lane(unsigned mask, uint64_t value, int lane_xor, int line);

// Padding may hold leftovers that look like host pointers.
template <class T>
ArgumentBytes without_padding(T& argument) {
  static_assert(std::is_trivially_copyable_v<T>, "a kernel's arguments are copied as bytes");
#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&argument);
  return std::as_bytes(std::span(&argument, 1));
#else
  return std::as_bytes(std::span(&argument, std::is_pointer_v<T> ? 1 : 0));
#endif
}

template <class... Parameters>
cudaError_t launch_kernel(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                          std::type_identity_t<Parameters>... arguments) {
  return launch_threads(*config, {without_padding(arguments)...}, [=] { kernel(arguments...); });
}

}  // namespace cuda_double

inline void __syncthreads(int line = __builtin_LINE()) {
  cuda_double::wait_for_block(line);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_xor, int width = 32,
                  int line = __builtin_LINE()) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) >= 4);
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = cuda_double::swap_with_lane(mask, bits, lane_xor % width, line);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline unsigned long long atomicAdd(unsigned long long* address, unsigned long long value) {
  const unsigned long long old = *address;
  *address = old + value;
  return old;
}

inline unsigned atomicAdd(unsigned* address, unsigned value) {
  const unsigned old = *address;
  *address = old + value;
  return old;
}

template <class T>
requires std::is_integral_v<T> T atomicMax(T* address, T value) {
  const T old = *address;
  *address = std::max(old, value);
  return old;
}

inline unsigned __umulhi(unsigned left, unsigned right) {
  return static_cast<unsigned>(uint64_t{left} * right >> 32);
}
