#pragma once

#include <cmath>

#include "lockstep/graph/math.hpp"

// The activations among the element-wise functions; see elementwise.hpp.

namespace lockstep {

struct Relu {
  static constexpr const char* name = "relu";
  static constexpr int arity = 1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return a < 0 ? T(0) : a;  // in this form a NaN passes through
  }
};

struct ReluGrad {
  static constexpr const char* name = "relu_grad";
  static constexpr int arity = 2;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T gradient, T output) const {
    return output <= 0 ? T(0) : gradient;
  }
};

// Clip{0, 6} is ReLU6.
struct Clip {
  static constexpr const char* name = "clip";
  static constexpr int arity = 1;
  float low = -0.5F;
  float high = 0.5F;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return a < low ? T(low) : (a > high ? T(high) : a);
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    return a > low && a < high ? T(1) : T(0);
  }
};

struct LeakyRelu {
  static constexpr const char* name = "leaky_relu";
  static constexpr int arity = 1;
  float leak = 0.01F;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return a < 0 ? a * leak : a;
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    return a > 0 ? T(1) : T(leak);
  }
};

struct Elu {
  static constexpr const char* name = "elu";
  static constexpr int arity = 1;
  float alpha = 1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    const T below = alpha * (exponential(a) - 1);
    return a > 0 ? a : below;
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    const T below = alpha * exponential(a);
    return a > 0 ? T(1) : below;
  }
};

struct Sigmoid {
  static constexpr const char* name = "sigmoid";
  static constexpr int arity = 1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return logistic(a);
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    const T power = exponential(-std::fabs(a));
    return power / ((1 + power) * (1 + power));
  }
};

struct Tanh {
  static constexpr const char* name = "tanh";
  static constexpr int arity = 1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return hyperbolic_tangent(a);
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    return 4 * Sigmoid{}.slope(2 * a);
  }
};

struct Silu {
  static constexpr const char* name = "silu";
  static constexpr int arity = 1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return a * logistic(a);
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    const T gate = logistic(a);
    return gate * (1 + a * (1 - gate));
  }
};

struct Softplus {
  static constexpr const char* name = "softplus";
  static constexpr int arity = 1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return (a > 0 ? a : T(0)) + std::log1p(exponential(-std::fabs(a)));
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    return logistic(a);
  }
};

struct HardSwish {
  static constexpr const char* name = "hard_swish";
  static constexpr int arity = 1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return a * Clip{0, 6}(a + 3, T(0)) / 6;
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    return a <= -3 ? T(0) : (a < 3 ? a / 3 + T(0.5) : T(1));
  }
};

struct Gelu {
  static constexpr const char* name = "gelu";
  static constexpr int arity = 1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return a / 2 * (1 + error_function(a * T(M_SQRT1_2)));
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    const T density = exponential(-a * a / 2) * T(M_2_SQRTPI * M_SQRT1_2 / 2);
    return (1 + error_function(a * T(M_SQRT1_2))) / 2 + a * density;
  }
};

// GPT-2's form, written with (1 + tanh(u)) / 2 = logistic(2u).
struct TanhGelu {
  static constexpr const char* name = "tanh_gelu";
  static constexpr int arity = 1;
  static constexpr double linear = 2 * M_2_SQRTPI * M_SQRT1_2;
  static constexpr double cubic = 0.044715 * linear;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return a * logistic(a * (T(linear) + T(cubic) * a * a));
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    const T gate = logistic(a * (T(linear) + T(cubic) * a * a));
    return gate + gate * (1 - gate) * a * (T(linear) + T(3 * cubic) * a * a);
  }
};

}  // namespace lockstep
