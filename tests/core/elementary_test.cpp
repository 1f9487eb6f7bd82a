// Our elementary functions against the C library's, which it computes in long double.

#include "lockstep/core/elementary.hpp"

#include <boost/test/unit_test.hpp>
#include <cfenv>
#include <cfloat>
#include <limits>
#include <vector>

#include "lockstep/core/numerics.hpp"
#include "lockstep/core/random.hpp"

using namespace lockstep;

namespace {

template <class T>
std::vector<T> special_arguments() {
  using Limits = std::numeric_limits<T>;
  std::vector<T> values;
  for (const T value : {T(0), Limits::denorm_min(), Limits::min(), T(0.5), T(1), T(2), T(2.5), T(3),
                        T(709.7), T(745), 1 / Limits::epsilon() + 1, 2 / Limits::epsilon(),
                        Limits::max(), Limits::infinity(), Limits::quiet_NaN()}) {
    values.insert(values.end(), {value, -value});
  }
  return values;
}

// In turn of any size, of everyday size, and near 1.
template <class T>
T random_argument(RandomSequence& random) {
  using Limits = std::numeric_limits<T>;
  const double high = random.word() * 0x1p-31 - 1;
  const double unit = high + random.word() * 0x1p-63;
  const auto scaled = [&](int least, int most) {
    return std::ldexp(unit, least + static_cast<int>(random.below(most - least + 1)));
  };
  switch (random.below(4)) {
    case 0:
      return T(scaled(Limits::min_exponent - Limits::digits, Limits::max_exponent));
    case 1:
      return T(1 + scaled(-Limits::digits, 0));
    default:
      return T(scaled(-4, 11));
  }
}

// Infinite for a wrong NaN, infinity or sign.
template <class T>
double error_in_ulps(T got, long double exact) {
  using Limits = std::numeric_limits<T>;
  const auto nearest = static_cast<T>(exact);
  if (std::isnan(got) || std::isnan(nearest)) {
    return std::isnan(got) == std::isnan(nearest) ? 0 : INFINITY;
  }
  if (std::signbit(got) != std::signbit(nearest) || std::isinf(got) || std::isinf(nearest)) {
    return got == nearest && got != 0 ? 0 : INFINITY;
  }
  const int exponent = std::max(std::ilogb(nearest), Limits::min_exponent - 1);
  return double(std::abs(got - exact) / std::ldexp(1.0L, exponent + 1 - Limits::digits));
}

template <class T>
void check_binary(const char* name, auto ours, auto exact, double allowed) {
  double worst = 0;
  std::pair<T, T> worst_at;
  const auto check = [&](T a, T b) {
    if (const double error = error_in_ulps<T>(ours(a, b), exact(a, b)); error > worst) {
      worst = error;
      worst_at = {a, b};
    }
  };
  for (const T a : special_arguments<T>()) {
    for (const T b : special_arguments<T>()) {
      check(a, b);
    }
  }
  RandomSequence random(17);
  for (int draw = 0; draw < 30'000; ++draw) {
    const T a = random_argument<T>(random);
    const T b = random_argument<T>(random);
    check(a, draw % 4 == 0 ? std::rint(b) : b);
  }
  BOOST_CHECK_MESSAGE(worst <= allowed, name << ": " << worst << " ulps at " << worst_at.first
                                             << ", " << worst_at.second);
}

template <class T>
void check_unary(const char* name, T (*ours)(T), long double (*exact)(long double), double ulps) {
  check_binary<T>(
      name, [&](T a, T) { return ours(a); }, [&](T a, T) { return exact(a); }, ulps);
}

}  // namespace

BOOST_AUTO_TEST_SUITE(elementary_functions)

BOOST_AUTO_TEST_CASE(doubles_are_accurate_and_have_the_special_cases_of_c) {
  check_unary<double>("exp", elementary::exp, expl, 1);
  check_unary<double>("expm1", elementary::expm1, expm1l, 2);
  check_unary<double>("log", elementary::log, logl, 1.5);
  check_unary<double>("log1p", elementary::log1p, log1pl, 2);
  check_unary<double>("sin", elementary::sin, sinl, 1);
  check_unary<double>("cos", elementary::cos, cosl, 1);
  check_unary<double>("tanh", elementary::tanh, tanhl, 3);
  check_unary<double>("erf", elementary::erf, erfl, 5);
  check_binary<double>(
      "pow", [](double x, double y) { return elementary::pow(x, y); }, powl, 1);
  check_binary<double>(
      "atan2", [](double y, double x) { return elementary::atan2(y, x); }, atan2l, 3);
}

BOOST_AUTO_TEST_CASE(floats_are_accurate_and_have_the_special_cases_of_c) {
  check_unary<float>("log", elementary::log, logl, 1.5);
  check_unary<float>("log1p", elementary::log1p, log1pl, 2);
  check_binary<float>(
      "pow", [](float x, float y) { return elementary::pow(x, y); }, powl, 0.51);
  check_binary<float>(
      "atan2", [](float y, float x) { return elementary::atan2(y, x); }, atan2l, 0.51);
}

// The importers fold integer powers in double, and then truncate.
BOOST_AUTO_TEST_CASE(representable_powers_are_exact) {
  for (int base = 2; base < 200; ++base) {
    double power = 1;
    for (int exponent = 0; power < 0x1p53; ++exponent, power *= base) {
      BOOST_REQUIRE_EQUAL(elementary::pow(double(base), double(exponent)), power);
      BOOST_REQUIRE(power > 0x1p24 || elementary::pow(float(base), float(exponent)) == power);
    }
    BOOST_REQUIRE_EQUAL(elementary::pow(double(base * base), 0.5), base);
  }
}

BOOST_AUTO_TEST_CASE(angles_near_multiples_of_a_quarter_turn_keep_their_digits) {
  for (const double x : {M_PI_2, M_PI, 2 * M_PI, 1e6 * M_PI, std::ldexp(6381956970095103.0, 797)}) {
    BOOST_CHECK_LE(error_in_ulps(elementary::sin(x), sinl(x)), 1);
    BOOST_CHECK_LE(error_in_ulps(elementary::cos(x), cosl(x)), 1);
  }
}

BOOST_AUTO_TEST_CASE(the_default_environment_rounds_to_nearest_and_keeps_subnormals) {
  std::fesetround(FE_UPWARD);
#ifdef __x86_64__
  constexpr unsigned flush_inputs_and_outputs = 0x8040;
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | flush_inputs_and_outputs);
#endif
  use_default_float_environment();
  const volatile float tiny = FLT_TRUE_MIN;
  BOOST_CHECK_EQUAL(same_bits<uint32_t>(tiny + tiny), 2U);
  BOOST_CHECK_EQUAL(1 + tiny, 1);
}

BOOST_AUTO_TEST_SUITE_END()
