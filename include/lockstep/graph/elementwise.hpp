#pragma once

#include <variant>

#include "lockstep/graph/activations.hpp"
#include "lockstep/graph/functions.hpp"

// DType-wise maths, written once for the CPU, CUDA and the float64 reference. Each function takes
// two arguments and ignores those past its arity. A function that is listed in ElementwiseFunction
// joins the op checks by itself, on inputs within 1 of `checked_near` or of 0. Its derivative is
// its slope(), or else stands in src/graph/derivatives.cpp.

namespace lockstep {

struct Constant {
  static constexpr const char* name = "constant";
  static constexpr int arity = 0;
  float value = 1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T /*a*/, T /*b*/) const {
    return value;
  }
};

struct Scale {
  static constexpr const char* name = "scale";
  static constexpr int arity = 1;
  double factor = -1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return a * static_cast<T>(factor);
  }
};

struct Shift {
  static constexpr const char* name = "shift";
  static constexpr int arity = 1;
  double amount = 1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return a + static_cast<T>(amount);
  }
};

struct Add {
  static constexpr const char* name = "add";
  static constexpr int arity = 2;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Subtract {
  static constexpr const char* name = "subtract";
  static constexpr int arity = 2;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T b) const {
    return a - b;
  }
};

struct Multiply {
  static constexpr const char* name = "multiply";
  static constexpr int arity = 2;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T b) const {
    return a * b;
  }
};

struct Divide {
  static constexpr const char* name = "divide";
  static constexpr int arity = 2;
  static constexpr float checked_near = 2;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T b) const {
    return a / b;
  }
};

struct Maximum {
  static constexpr const char* name = "maximum";
  static constexpr int arity = 2;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T b) const {
    return a < b || std::isnan(b) ? b : a;
  }
};

struct Less {
  static constexpr const char* name = "less";
  static constexpr int arity = 2;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T b) const {
    return a < b ? T(1) : T(0);
  }
};

struct Equal {
  static constexpr const char* name = "equal";
  static constexpr int arity = 2;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T b) const {
    return a == b ? T(1) : T(0);
  }
};

// Unlike a product with 0, it also removes an infinity.
struct KeepWhere {
  static constexpr const char* name = "keep_where";
  static constexpr int arity = 2;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T condition) const {
    return condition != 0 ? a : T(0);
  }
};

// Its value is b, but its gradient goes to a.
struct StraightThrough {
  static constexpr const char* name = "straight_through";
  static constexpr int arity = 2;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T /*a*/, T b) const {
    return b;
  }
};

using ElementwiseFunction =
    std::variant<Constant, Scale, Shift, Add, Subtract, Multiply, Divide, Maximum, Less, Equal,
                 KeepWhere, StraightThrough, Relu, ReluGrad, Clip, LeakyRelu, Elu, Sigmoid, Tanh,
                 Silu, Softplus, HardSwish, Gelu, TanhGelu, Abs, Floor, Sqrt, InverseSqrt, Power,
                 Exp, Log, Log1p, Erf, LogStudentPeak>;

template <class Function>
concept HasSlope = requires(Function function) {
  function.slope(0.0F);
};

// Takes a function's gradient back through it.
template <HasSlope Function>
struct Backward {
  static constexpr int arity = 2;
  Function function;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T gradient, T input) const {
    return gradient * function.slope(input);
  }
};

}  // namespace lockstep
