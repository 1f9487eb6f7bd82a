#include "lockstep/report/chart.hpp"

#include <boost/test/unit_test.hpp>
#include <cmath>

#include "lockstep/core/random.hpp"
#include "lockstep/report/console.hpp"

using namespace lockstep;

BOOST_AUTO_TEST_SUITE(report)

BOOST_AUTO_TEST_CASE(a_chart_puts_each_point_in_its_place_and_passes_over_nan) {
  const std::vector<ChartPoint> points = {{1, 3}, {2, 2}, {3, 1}, {4, NAN}, {18, 1}};
  BOOST_CHECK_EQUAL(draw_chart("loss", points, 18, {.columns = 30, .rows = 3}),
                    "loss\n"
                    "         3 |*\n"
                    "           | *\n"
                    "         1 |  ****************\n"
                    "           +---------- step 18\n");
  BOOST_CHECK_EQUAL(draw_chart("loss", {{1, NAN}}, 1, {}), "");
}

BOOST_AUTO_TEST_CASE(no_line_of_a_chart_is_wider_than_the_terminal) {
  RandomSequence random(3);
  for (int round = 0; round < 300; ++round) {
    std::vector<ChartPoint> points(1 + random.below(200));
    const double decades = random.uniform(0, 38);
    for (size_t i = 0; i < points.size(); ++i) {
      const double sign = round % 2 == 0 || random.below(2) == 0 ? 1 : -1;
      points[i] = {static_cast<double>(i + 1),
                   sign * std::pow(10, decades * random.uniform(-1, 1))};
    }
    const int columns = 1 + static_cast<int>(random.below(60));
    const std::string chart = draw_chart("loss", points, std::ssize(points), {columns});
    BOOST_CHECK(chart.find('*') != std::string::npos);
    for (size_t first = 0; first < chart.size(); first = chart.find('\n', first) + 1) {
      BOOST_CHECK_LE(chart.find('\n', first) - first, columns);
    }
  }
}

BOOST_AUTO_TEST_CASE(a_tally_weights_translation_by_tokens_and_leaves_out_nan) {
  Tally tally;
  tally.add({.loss = 1, .targets = 10, .metrics = {{"loss_bits", {2}}, {"wpb", {10}}}});
  tally.add({.loss = 3, .targets = 30, .metrics = {{"loss_bits", {6}}, {"wpb", {30}}}});
  tally.add({.loss = NAN,
             .targets = 20,
             .skipped = true,
             .metrics = {{"loss_bits", {NAN}}, {"wpb", {20}}}});
  BOOST_CHECK_EQUAL(tally.loss.value(), 2);
  BOOST_CHECK_EQUAL(tally.metric("loss_bits"), 5);
  BOOST_CHECK_EQUAL(tally.metric("wpb"), 20);
  BOOST_CHECK_EQUAL(tally.skipped, 1);
}

BOOST_AUTO_TEST_SUITE_END()
