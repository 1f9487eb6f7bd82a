#include "lockstep/graph/ops/math.hpp"

#include <boost/test/unit_test.hpp>
#include <cfloat>
#include <cmath>
#include <vector>

#include "backend/cpu/lanes.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/graph/ops/functions.hpp"

using namespace lockstep;

namespace {

// Some 260,000 floats from all binades, and the special ones.
std::vector<float> floats_of_every_size() {
  std::vector<float> values;
  for (const float value : {0.0F, FLT_TRUE_MIN, FLT_MIN, 0.25F, 0.5F, 1.0F, 88.72F, 88.73F, 103.9F,
                            104.0F, FLT_MAX, INFINITY, NAN}) {
    values.insert(values.end(), {value, -value});
  }
  for (uint64_t bits = 0; bits <= UINT32_MAX; bits += 16411) {
    values.push_back(same_bits<float>(static_cast<uint32_t>(bits)));
  }
  return values;
}

// In units of the last place. Infinite where only one of the two is not finite.
double last_place_error(float got, double exact) {
  const auto nearest = static_cast<float>(exact);
  if (got == nearest || (std::isnan(got) && std::isnan(exact))) {
    return 0;
  }
  if (!std::isfinite(got) || !std::isfinite(nearest)) {
    return INFINITY;
  }
  return std::abs(got - exact) / std::ldexp(1.0, std::max(std::ilogb(nearest), -126) - 23);
}

void check_accuracy(float (*fast)(float), double (*exact)(double), double allowed) {
  double worst = 0;
  float worst_at = 0;
  for (const float x : floats_of_every_size()) {
    if (const double error = last_place_error(fast(x), exact(x)); error > worst) {
      worst = error;
      worst_at = x;
    }
  }
  BOOST_CHECK_MESSAGE(worst <= allowed, worst << " units in the last place at " << worst_at);
}

float softmax_power(float x) {
  float power = 0;
  cpu::with_simd([&]<class V>() { power = cpu::softmax_exp(cpu::splat<V>(x))[0]; });
  return power;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(cpu_maths)

BOOST_AUTO_TEST_CASE(the_exponential_is_accurate_from_underflow_to_overflow) {
  check_accuracy(exponential, exponential, 1.5);
}

BOOST_AUTO_TEST_CASE(the_hyperbolic_tangent_is_accurate_everywhere) {
  check_accuracy(hyperbolic_tangent, hyperbolic_tangent, 8);
}

BOOST_AUTO_TEST_CASE(the_error_function_is_accurate_everywhere) {
  check_accuracy(error_function, error_function, 8);
}

BOOST_AUTO_TEST_CASE(the_logarithms_are_accurate_everywhere) {
  check_accuracy(elementary::log, log, 1.5);
  check_accuracy(elementary::log1p, log1p, 2);
}

BOOST_AUTO_TEST_CASE(the_logistic_function_is_accurate_down_to_the_subnormal_numbers) {
  check_accuracy([](float x) { return logistic(std::max(x, -87.0F)); },
                 [](double x) { return logistic(std::max(x, -87.0)); }, 3);
  BOOST_CHECK_EQUAL(logistic(-INFINITY), 0);
}

BOOST_AUTO_TEST_CASE(a_softmax_has_accurate_powers_and_zeros_in_place_of_the_smallest) {
  check_accuracy([](float x) { return softmax_power(std::clamp(x, -87.0F, 87.0F)); },
                 [](double x) { return std::exp(std::clamp(x, -87.0, 87.0)); }, 1.5);
  for (const float x : {-88.0F, -1e30F, -INFINITY}) {
    BOOST_CHECK_EQUAL(softmax_power(x), 0);
  }
  BOOST_CHECK_EQUAL(softmax_power(89), INFINITY);
}

BOOST_AUTO_TEST_CASE(sine_and_cosine_are_within_a_rounding_up_to_a_million_and_always_bounded) {
  RandomSequence random(5);
  double worst = 0;
  for (int draw = 0; draw < 100'000; ++draw) {
    const float x = std::ldexp(random.uniform(-1, 1), static_cast<int>(random.below(41)) - 20);
    worst = std::max(
        {worst, std::abs(Sin{}(x)-std::sin(double(x))), std::abs(Cos{}(x)-std::cos(double(x)))});
  }
  BOOST_CHECK_LT(worst, 0x1p-24);
  BOOST_CHECK_EQUAL(Sin{}(1e-30F), 1e-30F);
  BOOST_CHECK_EQUAL(Cos{}(0.0F), 1);
  BOOST_CHECK_LE(std::abs(Sin{}(3e38F)), 1);
  BOOST_CHECK(std::isnan(Cos{}(INFINITY)));
}

BOOST_AUTO_TEST_CASE(the_software_multiply_add_rounds_once) {
  RandomSequence random(8);
  const std::vector<float> all = floats_of_every_size();
  const auto any = [&] { return all[random.below(random.below(8) == 0 ? 26 : std::ssize(all))]; };
  int64_t wrong = 0;
  int64_t hard = 0;  // that a plain sum in double gets wrong
  for (int draw = 0; draw < 50'000; ++draw) {
    // Lane 1 cancels. In lanes 2 and 3 the product lies just beside half of c's last place.
    const float x = any();
    const float y = any();
    const float step = 0x1p-23F * static_cast<float>(1 + random.below(64));
    const float half = std::isnormal(x) ? std::ldexp(1.0F, std::ilogb(x) - 24) : 1;
    const cpu::Floats4 a = {x, x, half * (1 + step), -half * (1 + step)};
    const cpu::Floats4 b = {y, y, 1 - step, 1 - step};
    const cpu::Floats4 c = {any(), -x * y, x, x};
    const cpu::Floats4 got = cpu::fused_in_software(a, b, c);
    for (int lane = 0; lane < 4; ++lane) {
      const float exact = std::fma(a[lane], b[lane], c[lane]);
      const bool is_same = same_bits<uint32_t>(float{got[lane]}) == same_bits<uint32_t>(exact);
      wrong += is_same || (std::isnan(exact) && std::isnan(got[lane])) ? 0 : 1;
      hard += std::isfinite(exact) && float(double{a[lane]} * b[lane] + c[lane]) != exact ? 1 : 0;
    }
  }
  BOOST_CHECK_EQUAL(wrong, 0);
  BOOST_CHECK_GT(hard, 1000);
}

BOOST_AUTO_TEST_SUITE_END()
