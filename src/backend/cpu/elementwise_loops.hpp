#pragma once

#include <functional>

#include "lockstep/graph/ops/elementwise.hpp"

namespace lockstep::cpu {

// Counting in whole groups spares each function's loop the code for a remainder.
constexpr int64_t loop_group = 16;

// y[i] = function(a[i], b[i]) over `groups` groups. Inputs past the function's arity are not read.
template <class T>
using ContiguousLoop = std::function<void(const T* a, const T* b, T* y, uint32_t groups)>;

ContiguousLoop<float> float_loop(const Elementwise& op);
ContiguousLoop<int64_t> integer_loop(const Elementwise& op);  // of a function that TakesIntegers

}  // namespace lockstep::cpu
