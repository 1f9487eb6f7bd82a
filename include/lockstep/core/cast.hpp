#pragma once

#include <cstdint>
#include <type_traits>

#include "lockstep/core/portable.hpp"

namespace lockstep {

// A static_cast that is defined for every value; processors disagree on floats that do not fit.
// Integers wrap around. Floats are cut towards zero; NaN and those outside the range of int32_t
// (of int64_t, if that is the target) give the largest value.
template <class To, class From>
LOCKSTEP_PORTABLE To cast_to(From value) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                !std::is_same_v<To, bool>) {
    constexpr int64_t largest = sizeof(To) == 8 ? INT64_MAX : INT32_MAX;
    constexpr From limit = sizeof(To) == 8 ? 0x1p63F : 0x1p31F;
    return static_cast<To>(value >= -limit && value < limit ? static_cast<int64_t>(value)
                                                            : largest);
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace lockstep
