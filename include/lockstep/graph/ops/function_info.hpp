#pragma once

#include <type_traits>

#include "lockstep/core/cast.hpp"
#include "lockstep/graph/op_facts.hpp"

// An element-wise function is a struct, written once for the CPU, CUDA and the float64 reference:
//   info        see FunctionInfo;
//   operator()  the value, from `arity` arguments of one type: float, double or int64_t;
//   derivative  f'(x), for a function of one float. A function without it has a vjp instead,
//               which composes the gradient of input i from ops.
// Listing it at the end of its file puts it on both back ends and into the op checks. The checks
// draw its inputs around 0, or within 1 of `checked_near` if it has that member. Its fields must
// fit in 8 bytes, the room that the CUDA kernel has for them.

namespace lockstep {

enum class Signature {
  floats,      // floats -> float
  numbers,     // floats, or integers of one type -> the same
  comparison,  // two of one type -> boolean
  masked,      // any type, boolean -> the first's type
  typed,       // any type -> the function's own `dtype`
};

struct FunctionInfo {
  constexpr FunctionInfo(const char* function_name, int inputs, Signature types,
                         Autocast::Rule rule)
      : name(function_name), arity(inputs), signature(types), autocast(rule) {}

  const char* name;
  int arity;  // 0 to 2
  Signature signature;
  // `promote`; or `fp32_before_product` if results leave fp16's range or need more than 8 bits.
  Autocast::Rule autocast;
};

// Signed overflow is undefined, so integer arithmetic is done unsigned, where it wraps around.
template <class T>
LOCKSTEP_PORTABLE std::conditional_t<std::is_integral_v<T>, uint64_t, T> wrapping(T a) {
  return a;
}

// Kernels pass two arguments to every function; this drops those past its arity.
template <class Function, class T>
LOCKSTEP_PORTABLE T evaluate(const Function& function, T a, T b) {
  if constexpr (requires { function(a, b); }) {
    return function(a, b);
  } else if constexpr (requires { function(a); }) {
    return function(a);
  } else {
    return cast_to<T>(function());
  }
}

}  // namespace lockstep
