#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/cpu/vectors.hpp"

// Run-time dispatch: with_simd() compiles a kernel once for each instruction set. The kernel is a
// template on the vector type V, and must give the same bits for every V: each lane computes an
// output of its own, or a sum across lanes goes through lanes.hpp. Plain loops use vectorised().

// For a lambda that another lambda calls; write it after the parameters. Otherwise GCC may compile
// the lambda out of line for the base instruction set, which is slow. The symptom is the symbol
// add_product in the object file.
#define LOCKSTEP_INLINE_LAMBDA __attribute__((always_inline))
// Before a loop: no iteration reads what another stores, so no run-time test for overlap is needed.
#ifdef __clang__
#define LOCKSTEP_NO_OVERLAP _Pragma("clang loop vectorize(assume_safety)")
#else
#define LOCKSTEP_NO_OVERLAP _Pragma("GCC ivdep")
#endif

namespace lockstep::cpu {

#ifdef LOCKSTEP_WIDE_VECTORS

template <class Body>
LOCKSTEP_AVX512 [[gnu::flatten]] void with_floats16(Body body) {
  body.template operator()<Floats16>();
}

template <class Body>
LOCKSTEP_AVX2 [[gnu::flatten]] void with_floats8(Body body) {
  body.template operator()<Floats8>();
}

#endif

template <class Body>
[[gnu::flatten, gnu::noinline]] void with_floats4(Body body) {
  body.template operator()<Floats4>();
}

// For with_simd() and vectorised(): the widest that the processor and LOCKSTEP_MAX_LANES allow.
int64_t choose_simd_lanes();
inline int64_t simd_lanes() {
  static const int64_t lanes = choose_simd_lanes();
  return lanes;
}

// Calls a lambda of the form [=]<class V>() { ... }.
template <class Body>
void with_simd(Body body) {
#ifdef LOCKSTEP_WIDE_VECTORS
  if (const int64_t lanes = simd_lanes(); lanes > 4) {
    return lanes == 16 ? with_floats16(body) : with_floats8(body);
  }
#endif
  with_floats4(body);
}

// Leaves the vectorising to the compiler, which without fast-math reorders and fuses nothing.
// Capture by value: a loop bound or pointer behind a reference may alias the loop's stores.
template <class Body>
void vectorised(Body body) {
  with_simd([body]<class V>() { body(); });
}

template <class V>
LOCKSTEP_INLINE V load(const float* from) {
  using Unaligned [[gnu::aligned(alignof(float))]] = V;
  return *reinterpret_cast<const Unaligned*>(from);
}

template <class V>
LOCKSTEP_INLINE void store(float* to, const V& values) {
  using Unaligned [[gnu::aligned(alignof(float))]] = V;
  *reinterpret_cast<Unaligned*>(to) = values;
}

template <class V>
LOCKSTEP_INLINE V splat(float value) {
  V values;
  fill_lanes(values, value);
  return values;
}

// a * b + c, rounded once.
template <class V>
LOCKSTEP_INLINE V mul_add(const V& a, const V& b, const V& c) {
  V sum = c;
  add_product(sum, a, b);
  return sum;
}

template <class V>
LOCKSTEP_INLINE V mul_add(float a, const V& b, const V& c) {
  return mul_add(splat<V>(a), b, c);
}

// Calls body(first) for vectors that cover [0, count), which must hold at least one. The last may
// overlap the one before it, so the body must not add to what it stores.
template <class V, class Body>
LOCKSTEP_INLINE void for_each_vector(int64_t count, Body body) {
  for (int64_t first = 0; first < count; first += lanes_of<V>) {
    body(std::min(first, count - lanes_of<V>));
  }
}

}  // namespace lockstep::cpu
