#pragma once

#include "lockstep/graph/ops/function_info.hpp"

// Element-wise copies, arithmetic and comparisons; see function_info.hpp.

namespace lockstep {

struct Constant {
  static constexpr FunctionInfo info = {"constant", 0, Signature::typed, Autocast::promote};
  float value = 1;
  DType dtype = DType::f32;

  LOCKSTEP_PORTABLE float operator()() const { return value; }
  static constexpr auto vjp = no_gradient;
};

// With Elementwise::shape it broadcasts, and on a view it makes the view dense.
struct Copy {
  static constexpr FunctionInfo info = {"copy", 1, Signature::numbers, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a) const { return a; }
  ValueId vjp(auto& b, int /*i*/) const { return b.dy; }
};

// A Copy into another type. Kernels convert as they store, by cast_to().
struct Cast {
  static constexpr FunctionInfo info = {"cast", 1, Signature::typed, Autocast::promote};
  DType dtype = DType::f32;

  LOCKSTEP_PORTABLE auto operator()(auto a) const { return a; }
  ValueId vjp(auto& b, int /*i*/) const { return b.dy; }
};

struct Scale {
  static constexpr FunctionInfo info = {"scale", 1, Signature::numbers, Autocast::promote};
  double factor = -1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a) const {
    return wrapping(a) * cast_to<T>(factor);
  }

  ValueId vjp(auto& b, int /*i*/) const { return b.scale(b.dy, factor); }
};

struct Shift {
  static constexpr FunctionInfo info = {"shift", 1, Signature::numbers, Autocast::promote};
  double amount = 1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a) const {
    return wrapping(a) + cast_to<T>(amount);
  }

  ValueId vjp(auto& b, int /*i*/) const { return b.dy; }
};

struct Add {
  static constexpr FunctionInfo info = {"add", 2, Signature::numbers, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a, auto b) const { return wrapping(a) + b; }
  ValueId vjp(auto& b, int /*i*/) const { return b.dy; }
};

struct Subtract {
  static constexpr FunctionInfo info = {"subtract", 2, Signature::numbers, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a, auto b) const { return wrapping(a) - b; }
  ValueId vjp(auto& b, int i) const { return i == 0 ? b.dy : b.scale(b.dy, -1); }
};

struct Multiply {
  static constexpr FunctionInfo info = {"multiply", 2, Signature::numbers, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a, auto b) const { return wrapping(a) * b; }
  ValueId vjp(auto& b, int i) const { return b.multiply(b.dy, b.in(1 - i)); }
};

// Integers are cut towards zero, and give 0 where the divisor is 0.
struct Divide {
  static constexpr FunctionInfo info = {"divide", 2, Signature::numbers, Autocast::promote};
  static constexpr float checked_near = 2;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T b) const {
    if constexpr (std::is_integral_v<T>) {
      return b == 0 ? 0 : (b == -1 ? T(0 - wrapping(a)) : a / b);
    } else {
      return a / b;
    }
  }

  ValueId vjp(auto& b, int i) const {
    const ValueId quotient = b.divide(b.dy, b.in(1));
    return i == 0 ? quotient : b.scale(b.multiply(quotient, b.out(0)), -1);
  }
};

struct Less {
  static constexpr FunctionInfo info = {"less", 2, Signature::comparison, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a, auto b) const { return a < b; }
  static constexpr auto vjp = no_gradient;
};

struct Equal {
  static constexpr FunctionInfo info = {"equal", 2, Signature::comparison, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a, auto b) const { return a == b; }
  static constexpr auto vjp = no_gradient;
};

struct Maximum {
  static constexpr FunctionInfo info = {"maximum", 2, Signature::numbers, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a, auto b) const {
    return a < b || std::isnan(static_cast<float>(b)) ? b : a;
  }

  ValueId vjp(auto& b, int i) const {
    // A tie shares the gradient, as in PyTorch.
    const ValueId wins = b.cast(b.map(Less{}, b.in(1 - i), b.in(i)), DType::f32);
    const ValueId ties = b.cast(b.map(Equal{}, b.in(0), b.in(1)), DType::f32);
    return b.multiply(b.dy, b.add(wins, b.scale(ties, 0.5)));
  }
};

// Unlike a product with 0, it also removes an infinity.
struct KeepWhere {
  static constexpr FunctionInfo info = {"keep_where", 2, Signature::masked, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a, auto condition) const { return condition != 0 ? a : 0; }
  ValueId vjp(auto& b, int /*i*/) const { return b.map(*this, b.dy, b.in(1)); }
};

// Its value is b, but its gradient goes to a.
struct StraightThrough {
  static constexpr FunctionInfo info = {"straight_through", 2, Signature::floats,
                                        Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto /*a*/, auto b) const { return b; }
  ValueId vjp(auto& b, int i) const { return i == 0 ? b.dy : no_value; }
};

using Arithmetic = std::variant<Constant, Copy, Cast, Scale, Shift, Add, Subtract, Multiply, Divide,
                                Less, Equal, Maximum, KeepWhere, StraightThrough>;

}  // namespace lockstep
