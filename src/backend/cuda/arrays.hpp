#pragma once

// Device memory as kernels take it. On a GPU the lengths are unused. The test double checks every
// access against them, and adds them up as the bytes that a launch moves.

#include <cstddef>
#include <cstdint>

#include "lockstep/core/half.hpp"

#ifndef KERNEL_ASSERT
#define KERNEL_ASSERT(condition)
#endif

namespace lockstep::cuda {

template <class T>
struct Array {
  T* data = nullptr;
  int64_t bytes = 0;

  // The address of `count` elements.
  LOCKSTEP_PORTABLE T* at(int64_t first, [[maybe_unused]] int64_t count) const {
    KERNEL_ASSERT(first >= 0 && (first + count) * int64_t{sizeof(T)} <= bytes);
    return data + first;
  }

  LOCKSTEP_PORTABLE T& operator[](int64_t index) const { return *at(index, 1); }
};

template <class T>
constexpr int64_t bytes_of(int64_t count) {
  return count * int64_t{sizeof(T)};
}

template <class T>
Array<T> array_of(T* data, int64_t count) {
  return {data, bytes_of<T>(count)};
}

// An array of any dtype, known at run time, so that one kernel serves every mixture of precisions.
struct AnyArray {
  std::byte* data = nullptr;
  int64_t bytes = 0;
  DType dtype = DType::f32;

  template <class T>
  LOCKSTEP_PORTABLE Array<T> as() const {
    return {reinterpret_cast<T*>(data), bytes};
  }

  AnyArray part(int64_t first, int64_t count) const {
    const int64_t each = byte_size(dtype);
    return {data + first * each, count * each, dtype};
  }
};

}  // namespace lockstep::cuda
