#pragma once

#include <algorithm>
#include <cstdint>

// Run-time dispatch: with_simd() compiles a kernel once for each instruction set. The kernel is a
// template on the vector type V, so its results may depend on the width. Plain loops use
// vectorised() instead, which gives the same bits at every width.

#if defined(__x86_64__) && defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__)
#define LOCKSTEP_WIDE_VECTORS
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Wide vectors are passed only to functions that are inlined, so no calling convention applies.
#pragma GCC diagnostic ignored "-Wpsabi"
#define LOCKSTEP_INLINE [[gnu::always_inline]] inline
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

using Floats4 [[gnu::vector_size(16)]] = float;
using Floats8 [[gnu::vector_size(32)]] = float;
using Floats16 [[gnu::vector_size(64)]] = float;

template <class V>
constexpr int64_t lanes_of = sizeof(V) / sizeof(float);

LOCKSTEP_INLINE void fill_lanes(Floats4& to, float value) {
  to = Floats4{value, value, value, value};
}

LOCKSTEP_INLINE void add_product(Floats4& sum, const Floats4& a, const Floats4& b) {
#ifdef __aarch64__
  sum = vfmaq_f32(sum, a, b);
#else
  sum += a * b;
#endif
}

LOCKSTEP_INLINE void add_product(float& sum, float a, float b) {
  sum += a * b;
}

#ifdef LOCKSTEP_WIDE_VECTORS

[[gnu::target("avx2,fma")]] inline void fill_lanes(Floats8& to, float value) {
  to = _mm256_set1_ps(value);
}

[[gnu::target("avx512f")]] inline void fill_lanes(Floats16& to, float value) {
  to = _mm512_set1_ps(value);
}

[[gnu::target("avx2,fma")]] inline void add_product(Floats8& sum, const Floats8& a,
                                                    const Floats8& b) {
  sum = _mm256_fmadd_ps(a, b, sum);
}

[[gnu::target("avx512f")]] inline void add_product(Floats16& sum, const Floats16& a,
                                                   const Floats16& b) {
  sum = _mm512_fmadd_ps(a, b, sum);
}

template <class Body>
[[gnu::target("avx512f,avx512dq,avx512vl,avx512bw,fma"), gnu::flatten]] void with_floats16(
    Body body) {
  body.template operator()<Floats16>();
}

template <class Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void with_floats8(Body body) {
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

// a * b + c, rounded once where the processor can.
template <class V>
LOCKSTEP_INLINE V mul_add(const V& a, const V& b, const V& c) {
  V sum = c;
  add_product(sum, a, b);
  return sum;
}

template <class V>
requires(lanes_of<V> > 1) LOCKSTEP_INLINE V mul_add(float a, const V& b, const V& c) {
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
