#pragma once

#include <cmath>

#include "backend/cpu/simd.hpp"

// Passes over rows of any length with the vectors of simd.hpp.

namespace lockstep::cpu {

// A vector of 32-bit integers with as many lanes as V.
template <class V>
struct WordsLike {
  using Type [[gnu::vector_size(sizeof(V))]] = uint32_t;
};

template <class V>
using Words = typename WordsLike<V>::Type;

template <class V>
LOCKSTEP_INLINE Words<V> bits_of(const V& values) {
  return reinterpret_cast<Words<V>>(values);
}

// 0, 1, 2, ...
template <class V>
LOCKSTEP_INLINE V lane_numbers() {
  static constexpr float numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<V>(numbers);
}

// The first `count` lanes of `first`, and the other lanes of `rest`.
template <class V>
LOCKSTEP_INLINE V first_lanes(int64_t count, const V& first, const V& rest) {
  return lane_numbers<V>() < splat<V>(static_cast<float>(count)) ? first : rest;
}

// Ignores a NaN among the candidates.
template <class V>
LOCKSTEP_INLINE V larger(const V& candidates, const V& best) {
  return candidates > best ? candidates : best;
}

template <class V>
LOCKSTEP_INLINE V magnitudes(const V& values) {
  return reinterpret_cast<V>(bits_of(values) & 0x7fffffffU);
}

// Combines the lanes in a tree that depends on their number alone.
template <class V, class Combine>
LOCKSTEP_INLINE float fold_lanes(const V& values, Combine combine) {
  if constexpr (lanes_of<V> == 4) {
    return combine(combine(values[0], values[2]), combine(values[1], values[3]));
  } else {
    std::conditional_t<lanes_of<V> == 8, Floats4, Floats8> halves[2];
    std::memcpy(halves, &values, sizeof(V));
    return fold_lanes(combine(halves[0], halves[1]), combine);
  }
}

template <class V>
LOCKSTEP_INLINE float sum_of_lanes(const V& values) {
  return fold_lanes(values, [](const auto& a, const auto& b) { return a + b; });
}

template <class V>
LOCKSTEP_INLINE float largest_lane(const V& values) {
  return fold_lanes(values, [](const auto& a, const auto& b) { return larger(a, b); });
}

// exp(x), for x up to 88, by the method of exponential(); infinite at 89. It is 0 from -88 down, so
// that a softmax hardly ever makes the subnormal numbers on which products are slow.
template <class V>
LOCKSTEP_INLINE V softmax_exp(const V& exponents) {
  const V x = larger(splat<V>(-88), exponents);
  const V shifter = splat<V>(0x1.8p23F + 127);
  const V shifted = mul_add(1.44269504F, x, shifter);
  const V n = shifted - shifter;
  const V r = mul_add(2.12194440e-4F, n, mul_add(-0.693359375F, n, x));
  V power = splat<V>(1 / 5040.0F);
  for (const float coefficient : {1 / 720.0F, 1 / 120.0F, 1 / 24.0F, 1 / 6.0F, 0.5F, 1.0F, 1.0F}) {
    power = mul_add(power, r, splat<V>(coefficient));
  }
  return power * reinterpret_cast<V>(bits_of(shifted) << 23);
}

inline void load_first(Floats4& to, const float* from, int64_t count) {
  to = Floats4{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, count > 3 ? from[3] : 0};
}

inline void store_first(float* to, const Floats4& values, int64_t count) {
  for (int lane = 0; lane < 4 && lane < count; ++lane) {
    to[lane] = values[lane];
  }
}

#ifdef LOCKSTEP_WIDE_VECTORS

[[gnu::target("avx2")]] inline __m256i first_of_eight(int64_t count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)),
                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

[[gnu::target("avx2")]] inline void load_first(Floats8& to, const float* from, int64_t count) {
  to = _mm256_maskload_ps(from, first_of_eight(count));
}

[[gnu::target("avx2")]] inline void store_first(float* to, const Floats8& values, int64_t count) {
  _mm256_maskstore_ps(to, first_of_eight(count), values);
}

[[gnu::target("avx512f")]] inline void load_first(Floats16& to, const float* from, int64_t count) {
  to = _mm512_maskz_loadu_ps((1U << count) - 1, from);
}

[[gnu::target("avx512f")]] inline void store_first(float* to, const Floats16& values,
                                                   int64_t count) {
  _mm512_mask_storeu_ps(to, (1U << count) - 1, values);
}

#endif

// The same columns of any row: a whole vector, or the fewer that end the row.
template <class V, bool whole>
struct Columns {
  int64_t first;
  int64_t count = lanes_of<V>;

  // With zeros past the end.
  LOCKSTEP_INLINE V of(const float* row) const {
    if constexpr (whole) {
      return load<V>(row + first);
    } else {
      V values;
      load_first(values, row + first, count);
      return values;
    }
  }

  LOCKSTEP_INLINE void set(float* row, const V& values) const {
    if constexpr (whole) {
      store(row + first, values);
    } else {
      store_first(row + first, values, count);
    }
  }

  // The values, with `filler` past the end.
  LOCKSTEP_INLINE V padded(const V& values, float filler = 0) const {
    return whole ? values : first_lanes(count, values, splat<V>(filler));
  }
};

// Calls body(columns) over [first, end), first to last.
template <class V, class Body>
LOCKSTEP_INLINE void for_columns(int64_t first, int64_t end, Body body) {
  for (; first + lanes_of<V> <= end; first += lanes_of<V>) {
    body(Columns<V, true>{first});
  }
  if (first < end) {
    body(Columns<V, false>{first, end - first});
  }
}

// The sum of terms(columns) over a row. Each lane adds a run of terms first to last, and the runs
// are added first to last in double: an order that follows from the width alone.
template <class V, class Terms>
LOCKSTEP_INLINE float row_sum(int64_t width, Terms terms) {
  constexpr int64_t run = 32 * lanes_of<V>;
  double total = 0;
  for (int64_t first = 0; first < width; first += run) {
    V sums = {};
    for_columns<V>(first, std::min(width, first + run),
                   [&](auto columns) { sums += columns.padded(terms(columns)); });
    total += sum_of_lanes(sums);
  }
  return static_cast<float>(total);
}

// Ignores NaNs.
template <class V>
LOCKSTEP_INLINE float row_maximum(const float* row, int64_t width) {
  V best = splat<V>(-INFINITY);
  for_columns<V>(0, width, [&](auto columns) {
    best = larger(columns.padded(columns.of(row), -INFINITY), best);
  });
  return largest_lane(best);
}

}  // namespace lockstep::cpu
