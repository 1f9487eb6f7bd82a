#include "backend/cpu/vectors.hpp"

namespace lockstep::cpu {
namespace {

using Doubles2 [[gnu::vector_size(16)]] = double;
using Longs2 [[gnu::vector_size(16)]] = int64_t;

// The product of two floats is exact in double, but rounding the sum to double and then to float
// could round a near tie twice. Rounding first to the odd neighbour cannot (Boldo and Melquiond).
LOCKSTEP_INLINE Doubles2 sum_rounded_to_odd(Doubles2 a, Doubles2 b) {
  const Doubles2 sum = a + b;
  const Doubles2 from_b = sum - a;
  const Doubles2 error = (a - (sum - from_b)) + (b - from_b);
  const Doubles2 outwards = error * sum;  // NaN where the sum is not finite
  const auto overshoots = reinterpret_cast<Longs2>(outwards < 0);
  const auto falls_short = reinterpret_cast<Longs2>(outwards > 0);
  const Longs2 truncated = reinterpret_cast<Longs2>(sum) + overshoots;
  return reinterpret_cast<Doubles2>(truncated | ((overshoots | falls_short) & 1));
}

}  // namespace

// Sanitizers would make the hottest function of their build many times slower, and it has no
// pointers.
__attribute__((no_sanitize("address", "undefined"))) Floats4 fused_in_software(Floats4 a, Floats4 b,
                                                                               Floats4 c) {
  const Doubles2 low =
      sum_rounded_to_odd(Doubles2{a[0], a[1]} * Doubles2{b[0], b[1]}, Doubles2{c[0], c[1]});
  const Doubles2 high =
      sum_rounded_to_odd(Doubles2{a[2], a[3]} * Doubles2{b[2], b[3]}, Doubles2{c[2], c[3]});
  return Floats4{float(low[0]), float(low[1]), float(high[0]), float(high[1])};
}

}  // namespace lockstep::cpu
