#pragma once

#include <cstddef>
#include <span>

#include "lockstep/core/dtype.hpp"

namespace lockstep {

// Converts out.size() stored values of any dtype to Out: float, double, int32_t or int64_t.
// `stored` is in the machine's byte order, and need not be aligned. An integer Out takes only
// integers and Booleans.
template <class Out>
void decode(DType dtype, const std::byte* stored, std::span<Out> out);

}  // namespace lockstep
