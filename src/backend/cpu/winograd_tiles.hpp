#pragma once

#include <array>

#include "backend/cpu/simd.hpp"

// Winograd's F(4x4, 3x3): 36 multiplications for a 4x4 tile of outputs, where the plain sum has
// 144. With a 6x6 tile of inputs d and a filter g, and * for the product by elements,
//
//   y = At ((G g Gt) * (Bt d B)) A          dg = Gt ((A dy At) * (Bt d B)) G
//
// The matrices evaluate polynomials at 0, +-near, +-far and infinity. These points give half the
// rounding error of the usual 1 and 2. G is without its denominators, which point_scales holds.

namespace lockstep::cpu::winograd {

constexpr int tile_side = 4;
constexpr int point_side = 6;
constexpr int points = point_side * point_side;

constexpr float near = 0.625F;
constexpr float far = 1.5F;
constexpr float near2 = near * near;
constexpr float far2 = far * far;

constexpr double near_scale = 1 / (2.0 * near2 * (near2 - far2));
constexpr double far_scale = 1 / (2.0 * far2 * (far2 - near2));
constexpr double point_scales[point_side] = {
    1.0 / (near2 * far2), near_scale, near_scale, far_scale, far_scale, 1};

// Bt d
struct InputToPoints {
  static constexpr int from = 6;
  static constexpr int to = 6;
  template <class V>
  LOCKSTEP_INLINE static std::array<V, to> of(const std::array<V, from>& d) {
    const V near_even = mul_add(-far2, d[2], d[4]);
    const V near_odd = mul_add(-far2, d[1], d[3]);
    const V far_even = mul_add(-near2, d[2], d[4]);
    const V far_odd = mul_add(-near2, d[1], d[3]);
    return {mul_add(-near2, mul_add(-far2, d[0], d[2]), near_even),
            mul_add(near, near_odd, near_even),
            mul_add(-near, near_odd, near_even),
            mul_add(far, far_odd, far_even),
            mul_add(-far, far_odd, far_even),
            mul_add(-near2, near_odd, mul_add(-far2, d[3], d[5]))};
  }
};

// G g for 3 values, A dy for 4: the polynomial with these coefficients, at each point.
template <int count>
struct Evaluate {
  static constexpr int from = count;
  static constexpr int to = 6;
  template <class V>
  LOCKSTEP_INLINE static std::array<V, to> of(const std::array<V, from>& c) {
    const V near_even = mul_add(near2, c[2], c[0]);
    const V far_even = mul_add(far2, c[2], c[0]);
    const V near_odd = count == 4 ? mul_add(near2, c.back(), c[1]) : c[1];
    const V far_odd = count == 4 ? mul_add(far2, c.back(), c[1]) : c[1];
    return {c[0],
            mul_add(near, near_odd, near_even),
            mul_add(-near, near_odd, near_even),
            mul_add(far, far_odd, far_even),
            mul_add(-far, far_odd, far_even),
            c.back()};
  }
};

// The transpose of Evaluate: Gt m for 3 values, At m for 4.
template <int count>
struct Gather {
  static constexpr int from = 6;
  static constexpr int to = count;
  template <class V>
  LOCKSTEP_INLINE static std::array<V, to> of(const std::array<V, from>& m) {
    const V near_sum = m[1] + m[2];
    const V near_difference = m[1] - m[2];
    const V far_sum = m[3] + m[4];
    const V far_difference = m[3] - m[4];
    const V first = m[0] + near_sum + far_sum;
    const V second = mul_add(near, near_difference, far * far_difference);
    if constexpr (count == 3) {
      return {first, second, mul_add(near2, near_sum, mul_add(far2, far_sum, m[5]))};
    } else {
      return {first, second, mul_add(near2, near_sum, far2 * far_sum),
              mul_add(near2 * near, near_difference, mul_add(far2 * far, far_difference, m[5]))};
    }
  }
};

// Applies a rule down the columns of a square, and then along its rows. read(row, column) gives a
// vector of channels, and write(row, column, values) takes one.
template <class Rule, class V, class Read, class Write>
LOCKSTEP_INLINE void transform_square(Read read, Write write) {
  std::array<V, Rule::from> halfway[Rule::to];
#pragma GCC unroll 1
  for (int column = 0; column < Rule::from; ++column) {
    std::array<V, Rule::from> values;
#pragma GCC unroll 6
    for (int row = 0; row < Rule::from; ++row) {
      values[row] = read(row, column);
    }
    const std::array<V, Rule::to> results = Rule::of(values);
#pragma GCC unroll 6
    for (int row = 0; row < Rule::to; ++row) {
      halfway[row][column] = results[row];
    }
  }
#pragma GCC unroll 1
  for (int row = 0; row < Rule::to; ++row) {
    const std::array<V, Rule::to> results = Rule::of(halfway[row]);
#pragma GCC unroll 6
    for (int column = 0; column < Rule::to; ++column) {
      write(row, column, results[column]);
    }
  }
}

}  // namespace lockstep::cpu::winograd
