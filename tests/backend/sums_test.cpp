#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <cfloat>
#include <cmath>

#include "lockstep/backend/sums.hpp"
#include "lockstep/core/random.hpp"

using namespace lockstep;

namespace {

std::vector<uint64_t> total_of(const std::vector<double>& terms) {
  std::vector<uint64_t> words(common_totals * total_words);
  for (const double term : terms) {
    add_to_total(loss_total, term,
                 [&](int64_t word, uint64_t amount) { words.at(word) += amount; });
  }
  return words;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(sums)

BOOST_AUTO_TEST_CASE(quanta_round_to_the_nearest_and_keep_the_sign) {
  BOOST_CHECK_EQUAL(static_cast<int64_t>(to_quanta(2.75F, 1)), 3);
  BOOST_CHECK_EQUAL(static_cast<int64_t>(to_quanta(-2.5F, 1)), -2);
  BOOST_CHECK_EQUAL(from_quanta(to_quanta(-2047.5F, 0x1p40), 0x1p-40), -2047.5F);
  BOOST_CHECK_GT(magnitude_bits(NAN), magnitude_bits(-INFINITY));
  BOOST_CHECK_GT(magnitude_bits(-INFINITY), magnitude_bits(FLT_MAX));
}

BOOST_AUTO_TEST_CASE(a_total_is_exact_and_the_same_in_any_order) {
  RandomSequence random(3);
  std::vector<double> terms = {0.125};
  for (int i = 0; i < 500; ++i) {
    terms.push_back(std::ldexp(random.uniform(-1, 1), static_cast<int>(random.below(190)) - 70));
    terms.push_back(-terms.back());
  }
  const std::vector<uint64_t> words = total_of(terms);
  std::sort(terms.begin(), terms.end());
  BOOST_CHECK(total_of(terms) == words);
  BOOST_CHECK_EQUAL(read_total(words.data(), loss_total), 0.125);
}

BOOST_AUTO_TEST_CASE(a_total_takes_any_float_and_counts_what_is_not_finite) {
  for (const double term : {double(FLT_MAX), double(FLT_TRUE_MIN), -1e-20, 1.0 / 3, 0.0}) {
    BOOST_CHECK_SMALL(read_total(total_of({term}).data(), loss_total) - term, 0x1p-160);
  }
  const std::vector<uint64_t> words = total_of({NAN, 1, -INFINITY, 1e300});
  BOOST_CHECK_EQUAL(read_total(words.data(), not_finite_total), 3);
  BOOST_CHECK_EQUAL(read_total(words.data(), loss_total), 1);
}

// The grains {1000, 1002} and {1006}: their variance is that of the three values together.
BOOST_AUTO_TEST_CASE(running_moments_pool_unequal_grains) {
  std::vector<uint64_t> words((common_totals + moment_totals(1)) * total_words);
  const auto add = [&](int64_t word, uint64_t amount) { words.at(word) += amount; };
  add_moments(common_totals, 2, 0, 1001, 1, add);
  add_moments(common_totals, 1, 0, 1006, 0, add);
  float buffers[2] = {0, 1};
  move_running_moments({0, 1, 1, common_totals, 0.5}, 0, words.data(), buffers);
  BOOST_CHECK_CLOSE(buffers[0], 0.5 * 3008 / 3, 1e-5);
  BOOST_CHECK_CLOSE(buffers[1], 0.5 + 0.5 * 28 / 3, 1e-5);
}

BOOST_AUTO_TEST_SUITE_END()
