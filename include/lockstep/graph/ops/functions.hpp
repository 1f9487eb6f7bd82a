#pragma once

#include <cmath>
#include <type_traits>

#include "lockstep/graph/ops/function_info.hpp"
#include "lockstep/graph/ops/math.hpp"

// Roots, powers, logarithms and other mathematical functions; see function_info.hpp.

namespace lockstep {

struct Abs {
  static constexpr FunctionInfo info = {"abs", 1, Signature::numbers, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a) const { return std::fabs(a); }
  LOCKSTEP_PORTABLE int64_t operator()(int64_t a) const { return a < 0 ? 0 - wrapping(a) : a; }
  template <class T>
  LOCKSTEP_PORTABLE T derivative(T a) const {
    return T(a > 0) - T(a < 0);
  }
};

struct Floor {
  static constexpr FunctionInfo info = {"floor", 1, Signature::floats, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a) const { return std::floor(a); }
  ValueId vjp(auto& /*b*/, int /*i*/) const { return no_value; }
};

// To the nearest integer, and a half to the even one.
struct Round {
  static constexpr FunctionInfo info = {"round", 1, Signature::floats, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a) const { return std::rint(a); }
  ValueId vjp(auto& /*b*/, int /*i*/) const { return no_value; }
};

// What is left of a after a division that is cut towards zero. An integer divisor of 0 leaves a.
struct Fmod {
  static constexpr FunctionInfo info = {"fmod", 2, Signature::numbers, Autocast::promote};
  static constexpr float checked_near = 2;
  LOCKSTEP_PORTABLE auto operator()(auto a, auto b) const { return std::fmod(a, b); }
  LOCKSTEP_PORTABLE int64_t operator()(int64_t a, int64_t b) const {
    return b == 0 ? a : (b == -1 ? 0 : a % b);
  }

  ValueId vjp(auto& b, int i) const {
    return i == 0 ? b.dy : b.multiply(b.dy, b.divide(b.subtract(b.out(0), b.in(0)), b.in(1)));
  }
};

// Of integers. Sums give the others: a | b = a + b - (a & b), and a ^ b = a + b - 2 (a & b).
struct BitwiseAnd {
  static constexpr FunctionInfo info = {"bitwise_and", 2, Signature::numbers, Autocast::promote};
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T b) const {
    if constexpr (std::is_integral_v<T>) {
      return a & b;
    } else {
      return 0;
    }
  }

  ValueId vjp(auto& /*b*/, int /*i*/) const { return no_value; }
};

struct Sqrt {
  static constexpr FunctionInfo info = {"sqrt", 1, Signature::floats, Autocast::promote};
  static constexpr float checked_near = 2;
  LOCKSTEP_PORTABLE auto operator()(auto a) const { return std::sqrt(a); }
  template <class T>
  LOCKSTEP_PORTABLE T derivative(T a) const {
    return T(0.5) / std::sqrt(a);
  }
};

struct InverseSqrt {
  static constexpr FunctionInfo info = {"inverse_sqrt", 1, Signature::floats,
                                        Autocast::fp32_before_product};
  static constexpr float checked_near = 2;
  float epsilon = 0;  // added first
  LOCKSTEP_PORTABLE auto operator()(auto a) const { return 1 / std::sqrt(a + epsilon); }
  template <class T>
  LOCKSTEP_PORTABLE T derivative(T a) const {
    return T(-0.5) / (std::sqrt(a + epsilon) * (a + epsilon));
  }
};

struct Power {
  static constexpr FunctionInfo info = {"power", 1, Signature::floats,
                                        Autocast::fp32_before_product};
  static constexpr float checked_near = 2;
  float exponent = 2.5F;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a) const {
    return math::pow(a, T(exponent));
  }
  template <class T>
  LOCKSTEP_PORTABLE T derivative(T a) const {
    return exponent == 0 ? T(0) : exponent * math::pow(a, T(exponent) - 1);
  }
};

struct Exp {
  static constexpr FunctionInfo info = {"exp", 1, Signature::floats, Autocast::fp32_before_product};
  LOCKSTEP_PORTABLE auto operator()(auto a) const { return exponential(a); }
  LOCKSTEP_PORTABLE auto derivative(auto a) const { return exponential(a); }
};

struct Expm1 {
  static constexpr FunctionInfo info = {"expm1", 1, Signature::floats,
                                        Autocast::fp32_before_product};
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a) const {
    if constexpr (std::is_same_v<T, double>) {
      return math::expm1(a);
    } else {
      const T tail = 1 / 24.0F + a * (1 / 120.0F + a * (1 / 720.0F + a * (1 / 5040.0F)));
      const T near_zero = a + a * a * (0.5F + a * (1 / 6.0F + a * tail));
      const T further = exponential(a) - 1;
      return std::fabs(a) < 0.35F ? near_zero : further;
    }
  }
  LOCKSTEP_PORTABLE auto derivative(auto a) const { return exponential(a); }
};

struct Log {
  static constexpr FunctionInfo info = {"log", 1, Signature::floats, Autocast::fp32_before_product};
  static constexpr float checked_near = 2;
  LOCKSTEP_PORTABLE auto operator()(auto a) const { return math::log(a); }
  LOCKSTEP_PORTABLE auto derivative(auto a) const { return 1 / a; }
};

struct Log1p {
  static constexpr FunctionInfo info = {"log1p", 1, Signature::floats,
                                        Autocast::fp32_before_product};
  static constexpr float checked_near = 1;
  LOCKSTEP_PORTABLE auto operator()(auto a) const { return math::log1p(a); }
  LOCKSTEP_PORTABLE auto derivative(auto a) const { return 1 / (1 + a); }
};

struct Erf {
  static constexpr FunctionInfo info = {"erf", 1, Signature::floats, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a) const { return error_function(a); }
  template <class T>
  LOCKSTEP_PORTABLE T derivative(T a) const {
    return T(M_2_SQRTPI) * exponential(-a * a);
  }
};

// sin(x + quarters * pi / 2). In float it has no branches: x is reduced to a fraction of a turn in
// double, which adds an error of |x| * 2^-52.
template <class T>
LOCKSTEP_PORTABLE T shifted_sine(T x, int quarters) {
  if constexpr (std::is_same_v<T, double>) {
    return quarters == 0 ? math::sin(x) : math::cos(x);
  } else {
    const double turns = x * (0.5 * M_1_PI) + 0.25 * quarters;
    const double fraction = turns - std::rint(turns);
    const double half = fraction < 0 ? -0.5 : 0.5;
    const double angle = 2 * M_PI * (std::fabs(fraction) > 0.25 ? half - fraction : fraction);
    const double s = angle * angle;
    const double tail = 1 / 362880.0 + s * (-1 / 39916800.0 + s * (1 / 6227020800.0));
    return T(angle * (1 + s * (-1 / 6.0 + s * (1 / 120.0 + s * (-1 / 5040.0 + s * tail)))));
  }
}

struct Sin {
  static constexpr FunctionInfo info = {"sin", 1, Signature::floats, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a) const { return shifted_sine(a, 0); }
  LOCKSTEP_PORTABLE auto derivative(auto a) const { return shifted_sine(a, 1); }
};

struct Cos {
  static constexpr FunctionInfo info = {"cos", 1, Signature::floats, Autocast::promote};
  LOCKSTEP_PORTABLE auto operator()(auto a) const { return shifted_sine(a, 1); }
  LOCKSTEP_PORTABLE auto derivative(auto a) const { return -shifted_sine(a, 0); }
};

// a to the power of b. For integers a negative b gives 0, unless a is 1 or -1.
struct Raise {
  static constexpr FunctionInfo info = {"raise", 2, Signature::numbers,
                                        Autocast::fp32_before_product};
  static constexpr float checked_near = 2;
  LOCKSTEP_PORTABLE auto operator()(auto a, auto b) const { return math::pow(a, b); }
  LOCKSTEP_PORTABLE int64_t operator()(int64_t a, int64_t b) const {
    uint64_t result = b >= 0 || a == 1 || a == -1 ? 1 : 0;
    uint64_t square = a;
    for (uint64_t bits = b < 0 ? b & 1 : b; bits != 0; bits /= 2, square *= square) {
      result *= bits % 2 == 1 ? square : 1;
    }
    return static_cast<int64_t>(result);
  }

  ValueId vjp(auto& b, int i) const {
    const ValueId ratio = i == 0 ? b.divide(b.in(1), b.in(0)) : b.map(Log{}, b.in(0));
    return b.multiply(b.dy, b.multiply(b.out(0), ratio));
  }
};

// The angle of the point (b, a).
struct Atan2 {
  static constexpr FunctionInfo info = {"atan2", 2, Signature::floats, Autocast::promote};
  static constexpr float checked_near = 2;
  LOCKSTEP_PORTABLE auto operator()(auto a, auto b) const { return math::atan2(a, b); }
  ValueId vjp(auto& b, int i) const {
    const ValueId square = b.add(b.multiply(b.in(0), b.in(0)), b.multiply(b.in(1), b.in(1)));
    return b.divide(b.multiply(b.dy, i == 0 ? b.in(1) : b.scale(b.in(0), -1)), square);
  }
};

// The log density at 0 of Student's t with variance 1 and a > 2 degrees of freedom:
// lgamma((a + 1) / 2) - lgamma(a / 2) - ln((a - 2) pi) / 2. Its terms cancel to a thousandth of
// their size, so it is one function, in double, from the series of the two lgammas' difference.
struct LogStudentPeak {
  static constexpr FunctionInfo info = {"log_student_peak", 1, Signature::floats,
                                        Autocast::fp32_before_product};
  static constexpr float checked_near = 4;
  static constexpr double series_from = 12;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a) const {
    double x = a > 2 ? a / 2.0 : double(NAN);
    double product = 1;
    for (; x < series_from; x += 1) {
      product *= x / (x + 0.5);
    }
    const double s = 1 / (x * x);
    const double series = (-1 / 8.0 + s * (1 / 192.0 + s * (-1 / 640.0 + s * 17 / 14336.0))) / x;
    return T(math::log(product * product * x / ((a - 2.0) * M_PI)) / 2 + series);
  }
  template <class T>
  LOCKSTEP_PORTABLE T derivative(T a) const {
    double x = a > 2 ? a / 2.0 : double(NAN);
    double sum = 0;
    for (; x < series_from; x += 1) {
      sum += 1 / x - 1 / (x + 0.5);
    }
    const double s = 1 / (x * x);
    const double series = s * (1 / 8.0 + s * (-1 / 64.0 + s * (1 / 128.0 - s * 17 / 2048.0)));
    return T((sum + 0.5 / x + series - 1 / (a - 2.0)) / 2);
  }
};

using MathFunctions =
    std::variant<Abs, Floor, Round, Fmod, BitwiseAnd, Sqrt, InverseSqrt, Power, Exp, Expm1, Log,
                 Log1p, Erf, Sin, Cos, Raise, Atan2, LogStudentPeak>;

}  // namespace lockstep
