#pragma once

#include <cmath>
#include <cstdint>

// The vector types, and the few operations that each instruction set spells in its own way. Every
// form of an operation gives the same bits in each lane.
//
// LOCKSTEP_EMULATE_16_LANES builds the kernels of AVX-512 from AVX2, to test them without it.

#if defined(__x86_64__) && defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__)
#define LOCKSTEP_WIDE_VECTORS
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Wide vectors are passed only to functions that are inlined, so no calling convention applies.
#pragma GCC diagnostic ignored "-Wpsabi"
#define LOCKSTEP_INLINE [[gnu::always_inline]] inline

namespace lockstep::cpu {

using Floats4 [[gnu::vector_size(16)]] = float;
using Floats8 [[gnu::vector_size(32)]] = float;
using Floats16 [[gnu::vector_size(64)]] = float;

template <class V>
constexpr int64_t lanes_of = sizeof(V) / sizeof(float);

constexpr int64_t max_lanes = lanes_of<Floats16>;

// ---- For any processor

template <class V>
LOCKSTEP_INLINE void fill_lanes(V& to, float value) {
  to = value - V{};
}

// With zeros in the other lanes.
template <class V>
void load_first(V& to, const float* from, int64_t count) {
  to = V{};
  for (int lane = 0; lane < lanes_of<V> && lane < count; ++lane) {
    to[lane] = from[lane];
  }
}

template <class V>
void store_first(float* to, const V& values, int64_t count) {
  for (int lane = 0; lane < lanes_of<V> && lane < count; ++lane) {
    to[lane] = values[lane];
  }
}

template <class V>
void take_roots(V& x) {
  for (int lane = 0; lane < lanes_of<V>; ++lane) {
    x[lane] = std::sqrt(x[lane]);
  }
}

// a * b + c, rounded once, for a processor that has no such instruction.
Floats4 fused_in_software(Floats4 a, Floats4 b, Floats4 c);

template <class V>
void add_product(V& sum, const V& a, const V& b) {
  for (int lane = 0; lane < lanes_of<V>; ++lane) {
    sum[lane] = __builtin_fmaf(a[lane], b[lane], sum[lane]);
  }
}

#if defined(__aarch64__)

LOCKSTEP_INLINE void add_product(Floats4& sum, const Floats4& a, const Floats4& b) {
  sum = vfmaq_f32(sum, a, b);
}

#elif defined(__x86_64__)

LOCKSTEP_INLINE void add_product(Floats4& sum, const Floats4& a, const Floats4& b) {
  sum = fused_in_software(a, b, sum);
}

#endif

// ---- AVX2

#ifdef LOCKSTEP_WIDE_VECTORS
#define LOCKSTEP_AVX2 [[gnu::target("avx2,fma")]]

LOCKSTEP_AVX2 inline void fill_lanes(Floats8& to, float value) {
  to = _mm256_set1_ps(value);
}

LOCKSTEP_AVX2 inline __m256i first_of_eight(int64_t count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)),
                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

LOCKSTEP_AVX2 inline void load_first(Floats8& to, const float* from, int64_t count) {
  to = _mm256_maskload_ps(from, first_of_eight(count));
}

LOCKSTEP_AVX2 inline void store_first(float* to, const Floats8& values, int64_t count) {
  _mm256_maskstore_ps(to, first_of_eight(count), values);
}

LOCKSTEP_AVX2 inline void take_roots(Floats8& x) {
  x = _mm256_sqrt_ps(x);
}

LOCKSTEP_AVX2 inline void add_product(Floats8& sum, const Floats8& a, const Floats8& b) {
  sum = _mm256_fmadd_ps(a, b, sum);
}

// ---- AVX-512

#ifdef LOCKSTEP_EMULATE_16_LANES
#define LOCKSTEP_AVX512 LOCKSTEP_AVX2
#else
#define LOCKSTEP_AVX512 [[gnu::target("avx512f,avx512dq,avx512vl,avx512bw,fma")]]

LOCKSTEP_AVX512 inline void fill_lanes(Floats16& to, float value) {
  to = _mm512_set1_ps(value);
}

LOCKSTEP_AVX512 inline void load_first(Floats16& to, const float* from, int64_t count) {
  to = _mm512_maskz_loadu_ps((1U << count) - 1, from);
}

LOCKSTEP_AVX512 inline void store_first(float* to, const Floats16& values, int64_t count) {
  _mm512_mask_storeu_ps(to, (1U << count) - 1, values);
}

// GCC 12 warns of an undefined value in the form without a mask.
LOCKSTEP_AVX512 inline void take_roots(Floats16& x) {
  x = _mm512_maskz_sqrt_ps(0xffff, x);
}

LOCKSTEP_AVX512 inline void add_product(Floats16& sum, const Floats16& a, const Floats16& b) {
  sum = _mm512_fmadd_ps(a, b, sum);
}

#endif
#endif

}  // namespace lockstep::cpu
