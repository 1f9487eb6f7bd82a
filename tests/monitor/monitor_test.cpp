#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <cmath>
#include <functional>

#include "lockstep/backend/statistics.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/monitor/alerts.hpp"

using namespace lockstep;

namespace {

using Disturbance = std::function<void(StepReport&)>;

// "STEP signal layer" for each alert of 600 steady steps of two layers, after a disturbance.
std::string alerts_of(const Disturbance& disturb) {
  AlertMemory memory;
  std::string found;
  for (int64_t step = 1; step <= 600; ++step) {
    StepReport report = {.step = step, .samples = 128, .loss = 1, .gradient_norm = 2};
    report.targets = 128;
    report.activations = {{"first", 0, 3}, {"second", 0, 3}};
    disturb(report);
    if (const std::optional<Alert> alert = check_alerts(memory, report, NAN, 128, true)) {
      found += std::to_string(step) + " " + (alert->is_settled() ? "settled" : alert->signal) +
               (alert->layer.empty() ? "" : " " + alert->layer) + ";";
    }
  }
  return found;
}

Disturbance at_step_300(const Disturbance& disturb) {
  return [=](StepReport& report) {
    if (report.step == 300) {
      disturb(report);
    }
  };
}

}  // namespace

BOOST_AUTO_TEST_SUITE(monitor)

BOOST_AUTO_TEST_CASE(the_median_and_the_extremes_are_exact) {
  RandomSequence random(7);
  for (int round = 0; round < 40; ++round) {
    std::vector<float> values(1 + random.below(round < 10 ? 20 : 60'000));
    const int64_t kinds = round % 3 == 0 ? 1 + random.below(4) : 1'000'000;  // many ties, or few
    for (float& value : values) {
      value = static_cast<float>(random.below(kinds)) - 1;
    }
    // Makes every sampled value large, which forces the fallback.
    for (size_t i = 0; round % 4 == 1 && i < 1024; ++i) {
      values[i * 2'654'435'761U % values.size()] += 2e6;
    }
    std::vector<float> scratch(values.size());
    const OrderStatistics order = order_statistics(values, {}, scratch);
    std::sort(values.data(), values.data() + values.size());
    const double lower = values[(values.size() - 1) / 2];
    BOOST_CHECK_EQUAL(order.median, (lower + values[values.size() / 2]) / 2);
    BOOST_CHECK_EQUAL(order.least, values.front());
    BOOST_CHECK_EQUAL(order.greatest, values.back());
  }
}

BOOST_AUTO_TEST_CASE(a_learned_batch_without_a_gradient_is_no_collapse) {
  const auto learned_twice = [](StepReport& report) {
    if (report.step == 250 || report.step == 300) {
      report.loss = 0;
      report.gradient_norm = report.step == 250 ? 1e-12 : 0;
    }
  };
  BOOST_CHECK_EQUAL(alerts_of(learned_twice), "");
}

BOOST_AUTO_TEST_CASE(each_signal_alerts_when_it_leaves_its_range_and_then_settles) {
  BOOST_CHECK_EQUAL(alerts_of([](StepReport&) {}), "");
  BOOST_CHECK_EQUAL(alerts_of(at_step_300([](StepReport& r) { r.loss = 5; })),
                    "300 loss;320 settled;");
  for (const double norm : {30.0, 1e-4}) {
    BOOST_CHECK_EQUAL(alerts_of(at_step_300([=](StepReport& r) { r.gradient_norm = norm; })),
                      "300 gnorm;320 settled;");
  }
  for (const double spread : {40.0, 1e-4, double{NAN}}) {
    BOOST_CHECK_EQUAL(
        alerts_of(at_step_300([=](StepReport& r) { r.activations[1].spread = spread; })),
        "300 spread second;320 settled;");
  }
}

BOOST_AUTO_TEST_CASE(the_first_layer_affected_is_named_rather_than_the_worst) {
  const auto disturb = [](StepReport& r) {
    r.activations = {{"first", 0, 12}, {"second", 0, 1e6}};
  };
  BOOST_CHECK_EQUAL(alerts_of(at_step_300(disturb)), "300 spread first;320 settled;");
}

BOOST_AUTO_TEST_CASE(a_loss_that_grows_by_2_percent_a_step_alerts) {
  const auto grow = [](StepReport& r) {
    r.loss = std::pow(1.02, std::max<int64_t>(r.step - 300, 0));
  };
  BOOST_CHECK_EQUAL(alerts_of(grow), "376 loss;");
}

BOOST_AUTO_TEST_CASE(a_new_level_that_lasts_becomes_the_range) {
  const auto shift = [](StepReport& r) { r.activations[0].spread = r.step < 300 ? 3 : 300; };
  BOOST_CHECK_EQUAL(alerts_of(shift), "300 spread first;320 settled;");
}

BOOST_AUTO_TEST_CASE(a_short_batch_and_a_skipped_step_raise_none) {
  const auto shorten = [](StepReport& r) {
    r = {.step = r.step, .samples = 3, .loss = 20, .gradient_norm = 80, .targets = 3};
  };
  BOOST_CHECK_EQUAL(alerts_of(at_step_300(shorten)), "");
  BOOST_CHECK_EQUAL(alerts_of(at_step_300([](StepReport& r) { r.gradient_norm = NAN; })), "");
}

BOOST_AUTO_TEST_SUITE_END()
