#pragma once

#include <cmath>

#include "lockstep/graph/math.hpp"

// Roots, powers and other functions of analysis; see elementwise.hpp.

namespace lockstep {

struct Abs {
  static constexpr const char* name = "abs";
  static constexpr int arity = 1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return std::fabs(a);
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    return T(a > 0) - T(a < 0);
  }
};

struct Floor {
  static constexpr const char* name = "floor";
  static constexpr int arity = 1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return std::floor(a);
  }
};

struct Sqrt {
  static constexpr const char* name = "sqrt";
  static constexpr int arity = 1;
  static constexpr float checked_near = 2;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return std::sqrt(a);
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    return T(0.5) / std::sqrt(a);
  }
};

struct InverseSqrt {
  static constexpr const char* name = "inverse_sqrt";
  static constexpr int arity = 1;
  static constexpr float checked_near = 2;
  float epsilon = 0;  // added first
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return T(1) / std::sqrt(a + epsilon);
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    return T(-0.5) / (std::sqrt(a + epsilon) * (a + epsilon));
  }
};

struct Power {
  static constexpr const char* name = "power";
  static constexpr int arity = 1;
  static constexpr float checked_near = 2;
  float exponent = 2.5F;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return std::pow(a, T(exponent));
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    return exponent == 0 ? T(0) : exponent * std::pow(a, T(exponent) - 1);
  }
};

struct Exp {
  static constexpr const char* name = "exp";
  static constexpr int arity = 1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return exponential(a);
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    return exponential(a);
  }
};

struct Log {
  static constexpr const char* name = "log";
  static constexpr int arity = 1;
  static constexpr float checked_near = 2;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return std::log(a);
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    return 1 / a;
  }
};

struct Log1p {
  static constexpr const char* name = "log1p";
  static constexpr int arity = 1;
  static constexpr float checked_near = 1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return std::log1p(a);
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    return 1 / (1 + a);
  }
};

struct Erf {
  static constexpr const char* name = "erf";
  static constexpr int arity = 1;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    return error_function(a);
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
    return T(M_2_SQRTPI) * exponential(-a * a);
  }
};

// The log density at 0 of Student's t with variance 1 and a > 2 degrees of freedom:
// lgamma((a + 1) / 2) - lgamma(a / 2) - ln((a - 2) pi) / 2. Its terms cancel to a thousandth of
// their size, so it is one function, in double, from the series of the two lgammas' difference.
struct LogStudentPeak {
  static constexpr const char* name = "log_student_peak";
  static constexpr int arity = 1;
  static constexpr float checked_near = 4;
  static constexpr double series_from = 12;
  template <class T>
  LOCKSTEP_PORTABLE T operator()(T a, T /*b*/) const {
    double x = a > 2 ? a / 2.0 : double(NAN);
    double product = 1;
    for (; x < series_from; x += 1) {
      product *= x / (x + 0.5);
    }
    const double s = 1 / (x * x);
    const double series = (-1 / 8.0 + s * (1 / 192.0 + s * (-1 / 640.0 + s * 17 / 14336.0))) / x;
    return T(std::log(product * product * x / ((a - 2.0) * M_PI)) / 2 + series);
  }
  template <class T>
  LOCKSTEP_PORTABLE T slope(T a) const {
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

}  // namespace lockstep
