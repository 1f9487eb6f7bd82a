#pragma once

#include <cmath>

#include "lockstep/graph/ops/function_info.hpp"
#include "lockstep/graph/ops/math.hpp"

// The activations among the element-wise functions; see function_info.hpp.

namespace lockstep {

struct ReluGrad {
  static constexpr FunctionInfo info = {"relu_grad", 2, Signature::floats, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto gradient, auto output) const {
    return output <= 0 ? 0 : gradient;
  }

  ValueId vjp(auto& b, int i) const { return i == 0 ? b.map(*this, b.dy, b.in(1)) : no_value; }
};

struct Relu {
  static constexpr FunctionInfo info = {"relu", 1, Signature::numbers, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a) const {
    return a < 0 ? 0 : a;  // in this form a NaN passes through
  }

  ValueId vjp(auto& b, int /*i*/) const { return b.map(ReluGrad{}, b.dy, b.out(0)); }
};

// Clip{0, 6} is ReLU6.
struct Clip {
  static constexpr FunctionInfo info = {"clip", 1, Signature::numbers, Autocast::promote};
  float low = -0.5F;
  float high = 0.5F;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a) const {
    return a < low ? cast_to<T>(low) : (a > high ? cast_to<T>(high) : a);
  }
  template <class T>
  LOCKSTEP_PORTABLE T derivative(T a) const {
    return a > low && a < high ? T(1) : T(0);
  }
};

struct LeakyRelu {
  static constexpr FunctionInfo info = {"leaky_relu", 1, Signature::floats, Autocast::promote};
  float leak = 0.01F;
  LOCKSTEP_PORTABLE auto operator()(auto a) const { return a < 0 ? a * leak : a; }
  template <class T>
  LOCKSTEP_PORTABLE T derivative(T a) const {
    return a > 0 ? T(1) : T(leak);
  }
};

struct Elu {
  static constexpr FunctionInfo info = {"elu", 1, Signature::floats, Autocast::promote};
  float alpha = 1;
  LOCKSTEP_PORTABLE auto operator()(auto a) const {
    const auto below = alpha * (exponential(a) - 1);
    return a > 0 ? a : below;
  }
  LOCKSTEP_PORTABLE auto derivative(auto a) const {
    const auto below = alpha * exponential(a);
    return a > 0 ? 1 : below;
  }
};

struct Sigmoid {
  static constexpr FunctionInfo info = {"sigmoid", 1, Signature::floats, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a) const { return logistic(a); }
  LOCKSTEP_PORTABLE auto derivative(auto a) const {
    const auto power = exponential(-std::fabs(a));
    return power / ((1 + power) * (1 + power));
  }
};

struct Tanh {
  static constexpr FunctionInfo info = {"tanh", 1, Signature::floats, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a) const { return hyperbolic_tangent(a); }
  LOCKSTEP_PORTABLE auto derivative(auto a) const { return 4 * Sigmoid{}.derivative(2 * a); }
};

struct Silu {
  static constexpr FunctionInfo info = {"silu", 1, Signature::floats, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a) const { return a * logistic(a); }
  LOCKSTEP_PORTABLE auto derivative(auto a) const {
    const auto gate = logistic(a);
    return gate * (1 + a * (1 - gate));
  }
};

struct Softplus {
  static constexpr FunctionInfo info = {"softplus", 1, Signature::floats,
                                        Autocast::fp32_before_product};
  LOCKSTEP_PORTABLE auto operator()(auto a) const {
    return (a > 0 ? a : 0) + math::log1p(exponential(-std::fabs(a)));
  }
  LOCKSTEP_PORTABLE auto derivative(auto a) const { return logistic(a); }
};

struct HardSwish {
  static constexpr FunctionInfo info = {"hard_swish", 1, Signature::floats, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a) const { return a * Clip{0, 6}(a + 3) / 6; }
  template <class T>
  LOCKSTEP_PORTABLE T derivative(T a) const {
    return a <= -3 ? T(0) : (a < 3 ? a / 3 + T(0.5) : T(1));
  }
};

struct Gelu {
  static constexpr FunctionInfo info = {"gelu", 1, Signature::floats, Autocast::promote};
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a) const {
    return a / 2 * (1 + error_function(a * T(M_SQRT1_2)));
  }
  template <class T>
  LOCKSTEP_PORTABLE T derivative(T a) const {
    const T density = exponential(-a * a / 2) * T(M_2_SQRTPI * M_SQRT1_2 / 2);
    return (1 + error_function(a * T(M_SQRT1_2))) / 2 + a * density;
  }
};

// GPT-2's form, written with (1 + tanh(u)) / 2 = logistic(2u).
struct TanhGelu {
  static constexpr FunctionInfo info = {"tanh_gelu", 1, Signature::floats, Autocast::promote};
  static constexpr double linear = 2 * M_2_SQRTPI * M_SQRT1_2;
  static constexpr double cubic = 0.044715 * linear;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a) const {
    return a * logistic(a * (T(linear) + T(cubic) * a * a));
  }
  template <class T>
  LOCKSTEP_PORTABLE T derivative(T a) const {
    const T gate = logistic(a * (T(linear) + T(cubic) * a * a));
    return gate + gate * (1 - gate) * a * (T(linear) + T(3 * cubic) * a * a);
  }
};

using Activations = std::variant<ReluGrad, Relu, Clip, LeakyRelu, Elu, Sigmoid, Tanh, Silu,
                                 Softplus, HardSwish, Gelu, TanhGelu>;

}  // namespace lockstep
