#pragma once

#include <cmath>
#include <type_traits>

#include "lockstep/graph/op_facts.hpp"
#include "lockstep/graph/ops/function_info.hpp"

// The ops that combine or order elements of any dtype. A captured graph brings their gradients.

namespace lockstep {

enum class Combine { add, multiply, maximum, minimum, replace };

// Whether `later` replaces `best` as the maximum or minimum. A NaN beats every number.
template <class T>
LOCKSTEP_PORTABLE bool displaces(Combine how, T later, T best) {
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(later) || std::isnan(best)) {
      return !std::isnan(best);
    }
  }
  return how == Combine::maximum ? later > best : later < best;
}

// T is a float, a double or an int64_t.
template <class T>
LOCKSTEP_PORTABLE T combined(Combine how, T earlier, T later) {
  if (how == Combine::add || how == Combine::multiply) {
    return T(how == Combine::add ? wrapping(earlier) + later : wrapping(earlier) * later);
  }
  return how == Combine::replace || displaces(how, later, earlier) ? later : earlier;
}

// (x {outer, length, inner}) -> y {outer, inner}, place i32 {outer, inner}: the product, maximum or
// minimum along the middle axis, and for the last two its first place.
struct Reduce {
  static constexpr const char* name = "reduce";
  Combine how = Combine::maximum;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

// (x {outer, length, inner}) -> each element combined with all before it on the middle axis. Floats
// are combined in double.
struct Scan {
  static constexpr const char* name = "scan";
  Combine how = Combine::add;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

// (x {rows, length}) -> each row sorted, and the i32 places that its elements came from. Equal
// elements keep their order, and NaN is the largest.
struct Sort {
  static constexpr const char* name = "sort";
  bool descending = false;

  // Unsigned numbers that rise in the sorted order.
  LOCKSTEP_PORTABLE uint64_t key(int64_t x) const {
    const uint64_t rising = static_cast<uint64_t>(x) ^ (uint64_t{1} << 63);
    return descending ? ~rising : rising;
  }
  LOCKSTEP_PORTABLE uint64_t key(float x) const {
    const int64_t size = same_bits<uint32_t>(x) & 0x7fffffffU;
    return key(std::isnan(x) ? int64_t{INT32_MAX} : (x < 0 ? -size : size));
  }

  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

// (table {V, width}, indices i32 {places}, updates {places, width}) -> the table, with each update
// combined into the row that its index names, in the order of the indices. So with `replace` the
// last one wins. An index outside [0, V) is ignored.
struct Scatter {
  static constexpr const char* name = "scatter";
  Combine how = Combine::replace;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

using OrderOps = std::variant<Reduce, Scan, Sort, Scatter>;

}  // namespace lockstep
