#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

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

// Combines the first half of the lanes with the second, again and again.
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

// 16 partial sums, in as many vectors as that takes. Their total has one order at every width.
template <class V>
struct SixteenSums {
  static constexpr int vectors = max_lanes / lanes_of<V>;
  V parts[vectors] = {};

  LOCKSTEP_INLINE float total() const {
    V folded = parts[0];
    if constexpr (vectors == 2) {
      folded += parts[1];
    } else if constexpr (vectors == 4) {
      folded = (parts[0] + parts[2]) + (parts[1] + parts[3]);
    }
    return fold_lanes(folded, [](const auto& a, const auto& b) { return a + b; });
  }
};

template <class V>
LOCKSTEP_INLINE float largest_lane(const V& values) {
  return fold_lanes(values, [](const auto& a, const auto& b) { return larger(a, b); });
}

// exp(x), for x up to 88, by the method of exponential(); infinite at 89. It is 0 from -88 down.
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

// For a softmax whose weights go on into products. Those below 1e-26 of the largest become 0: they
// change no sum, but would lead to subnormal numbers, on which many processors are slow.
template <class V>
LOCKSTEP_INLINE V weight_exp(const V& exponents) {
  return softmax_exp(exponents < splat<V>(-60) ? splat<V>(-88) : exponents);
}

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

// The sum of terms(columns) over a row. In a run of 512 terms, term i goes to partial sum i % 16,
// first to last. The runs are added first to last in double.
template <class V, class Terms>
LOCKSTEP_INLINE float row_sum(int64_t width, Terms terms) {
  constexpr int64_t run = 512;
  double total = 0;
  for (int64_t first = 0; first < width;) {
    const int64_t end = std::min(width, first + run);
    SixteenSums<V> sums;
    for (; first + max_lanes <= end; first += max_lanes) {
#pragma GCC unroll 4
      for (int i = 0; i < SixteenSums<V>::vectors; ++i) {
        sums.parts[i] += terms(Columns<V, true>{first + i * lanes_of<V>});
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < SixteenSums<V>::vectors; ++i) {
      if (first < end) {
        const Columns<V, false> rest = {first, std::min(lanes_of<V>, end - first)};
        sums.parts[i] += rest.padded(terms(rest));
        first += rest.count;
      }
    }
    total += sums.total();
  }
  return static_cast<float>(total);
}

// Ignores NaNs. The addition turns -0 into +0, since which of them wins depends on the width.
template <class V>
LOCKSTEP_INLINE float row_maximum(const float* row, int64_t width) {
  V best = splat<V>(-INFINITY);
  for_columns<V>(0, width, [&](auto columns) {
    best = larger(columns.padded(columns.of(row), -INFINITY), best);
  });
  return largest_lane(best) + 0.0F;
}

}  // namespace lockstep::cpu
