#include <boost/test/unit_test.hpp>
#include <cmath>

#include "lockstep/config/layout.hpp"
#include "lockstep/config/learning_rate.hpp"
#include "lockstep/core/random.hpp"
#include "support/helpers.hpp"

using namespace lockstep;

namespace {

LearningRate rate_for(int64_t samples, int64_t batch, const LrRecipe& lr, int64_t steps = 1) {
  return {lr, Batches({.batch = batch, .grain = 1, .steps = steps}, samples)};
}

constexpr int64_t imagenet = 1'281'167;

}  // namespace

BOOST_AUTO_TEST_SUITE(learning_rate)

BOOST_AUTO_TEST_CASE(decay_steps_follow_the_global_batch) {
  const LrRecipe lr = {.lr = 0.045, .decay = 0.94, .epochs_per_decay = 2.5};
  BOOST_CHECK_EQUAL(rate_for(1'271'167, 64, lr).decay_steps(), 49'654);
  BOOST_CHECK_EQUAL(rate_for(1'271'167, 512, lr).decay_steps(), 6'206);
}

BOOST_AUTO_TEST_CASE(decay_steps_are_at_least_one_and_not_cut_short_by_rounding) {
  BOOST_CHECK_EQUAL(rate_for(10, 64, {.epochs_per_decay = 0.5}).decay_steps(), 1);
  BOOST_CHECK_EQUAL(rate_for(10'000, 100, {.epochs_per_decay = 0.29}).decay_steps(), 29);
}

BOOST_AUTO_TEST_CASE(the_rate_scales_with_the_batch) {
  LrRecipe lr = {.lr = 0.045, .base_batch = 64};
  BOOST_CHECK_CLOSE(rate_for(1'271'167, 512, lr).at(0), 0.36, 1e-12);
  lr.scaling = LrScaling::sqrt;
  BOOST_CHECK_CLOSE(rate_for(1'271'167, 256, lr).at(0), 0.09, 1e-12);
  lr.scaling = LrScaling::none;
  BOOST_CHECK_EQUAL(rate_for(1'271'167, 512, lr).at(0), 0.045);
}

BOOST_AUTO_TEST_CASE(the_staircase_falls_to_its_floor) {
  const LearningRate lr =
      rate_for(imagenet, 32, {.lr = 1, .decay = 0.5, .epochs_per_decay = 2, .min_lr = 0.375});
  BOOST_CHECK_EQUAL(lr.at(80'071), 1);
  BOOST_CHECK_EQUAL(lr.at(80'072), 0.5);
  BOOST_CHECK_EQUAL(lr.at(160'143), 0.5);
  BOOST_CHECK_EQUAL(lr.at(160'144), 0.375);
}

BOOST_AUTO_TEST_CASE(without_the_staircase_the_rate_falls_at_every_step) {
  const LearningRate lr = rate_for(1000, 100, {.lr = 1, .decay = 0.25, .staircase = false});
  BOOST_CHECK_CLOSE(lr.at(5), 0.5, 1e-12);
}

BOOST_AUTO_TEST_CASE(the_warm_up_rises_from_zero) {
  const LearningRate lr = rate_for(imagenet, 256, {.lr = 1, .warmup_epochs = 5});
  BOOST_CHECK_EQUAL(lr.at(0), 0);
  BOOST_CHECK_EQUAL(lr.at(12'511), 0.5);
  BOOST_CHECK_EQUAL(lr.at(25'022), 1);
}

BOOST_AUTO_TEST_CASE(the_warm_up_ignores_the_floor_and_does_not_delay_the_decay) {
  const LearningRate lr =
      rate_for(1000, 100, {.lr = 1, .decay = 0.5, .min_lr = 0.2, .warmup_steps = 20});
  BOOST_CHECK_EQUAL(lr.at(2), 0.1);
  BOOST_CHECK_EQUAL(lr.at(20), 0.25);
}

BOOST_AUTO_TEST_CASE(a_piecewise_rate_changes_at_its_epochs) {
  LrRecipe recipe = {
      .lr = 1, .schedule = LrSchedule::piecewise, .decay = 0.5, .change_epochs = {3, 5}};
  BOOST_CHECK_EQUAL(rate_for(imagenet, 32, recipe).at(200'182), 0.25);
  recipe.values = {0.3, 0.01};
  const LearningRate lr = rate_for(imagenet, 32, recipe);
  BOOST_CHECK_EQUAL(lr.at(120'108), 1);
  BOOST_CHECK_EQUAL(lr.at(120'109), 0.3);
  BOOST_CHECK_EQUAL(lr.at(200'181), 0.3);
  BOOST_CHECK_EQUAL(lr.at(200'182), 0.01);
}

BOOST_AUTO_TEST_CASE(the_inverse_square_root_matches_fairseq) {
  const LrRecipe lr = {.lr = 4e-4, .schedule = LrSchedule::inverse_sqrt, .warmup_steps = 8000};
  BOOST_CHECK_CLOSE(rate_for(1000, 10, lr).at(157'700), 9.00926e-5, 1e-4);
}

BOOST_AUTO_TEST_CASE(the_cosine_runs_from_the_warm_up_to_the_last_step) {
  const LrRecipe recipe = {
      .lr = 1e-3, .schedule = LrSchedule::cosine, .min_lr = 1e-4, .warmup_steps = 100};
  const LearningRate lr = rate_for(1000, 10, recipe, 2000);
  BOOST_CHECK_CLOSE(lr.at(100), 1e-3, 1e-12);
  BOOST_CHECK_CLOSE(lr.at(1050), 5.5e-4, 1e-12);
  BOOST_CHECK_CLOSE(lr.at(2000), 1e-4, 1e-12);
}

BOOST_AUTO_TEST_SUITE_END()

BOOST_AUTO_TEST_SUITE(plan)

BOOST_AUTO_TEST_CASE(the_grains_of_an_epoch_cover_each_place_once) {
  RandomSequence random(4);
  for (int trial = 0; trial < 200; ++trial) {
    const Recipe recipe = {.batch = 1 + random.below(20),
                           .grain = 1 + random.below(8),
                           .drop_last = random.below(2) == 0,
                           .epochs = 2};
    const int64_t samples = recipe.batch + random.below(60);
    const Batches batches(recipe, samples);
    int64_t next = 0;
    for (int64_t step = batches.steps_per_epoch(); step < batches.total_steps(); ++step) {
      for (int64_t grain = 0; grain < batches.grains_in(step); ++grain) {
        const GrainSpan span = batches.span(step, grain);
        BOOST_REQUIRE(span.epoch == 1 && span.first == next &&
                      span.position == next % recipe.batch);
        BOOST_REQUIRE(span.samples > 0 && span.samples <= recipe.grain);
        next += span.samples;
      }
    }
    BOOST_CHECK_EQUAL(next, recipe.drop_last ? samples - samples % recipe.batch : samples);
  }
}

BOOST_AUTO_TEST_CASE(either_of_micro_batch_and_accumulate_settles_the_other) {
  const Recipe recipe = {.batch = 128, .grain = 8};
  BOOST_CHECK_EQUAL(grains_in_flight({.ranks = 3}, recipe), 0);
  BOOST_CHECK_EQUAL(grains_in_flight({.ranks = 3, .micro_batch = 20}, recipe), 2);
  BOOST_CHECK_EQUAL(grains_in_flight({.ranks = 3, .accumulate = 2}, recipe), 3);
  BOOST_CHECK_EQUAL(grains_in_flight({.ranks = 2, .micro_batch = 16, .accumulate = 4}, recipe), 2);
  Recipe implied;
  resolve_batch(implied, {.ranks = 3, .micro_batch = 16, .accumulate = 2});
  BOOST_CHECK_EQUAL(implied.batch, 96);
}

BOOST_AUTO_TEST_CASE(a_printed_recipe_parses_to_itself) {
  Recipe recipe = {.model = {.hidden = {3, 4}, .dropout = 0.1 + 0.2},
                   .optimizer = {.kind = OptimizerKind::rmsprop_tf, .no_decay = {"*.bias", "bn*"}},
                   .lr = {.warmup_steps = 0},
                   .seed = (int64_t{1} << 59) + 1,
                   .batch = 7};
  resolve(recipe);
  Recipe parsed;
  const std::vector<OptionValue> values = recipe_values(recipe);
  auto value = values.begin();
  for (const SettingGroup& group : recipe_settings(parsed)) {
    for (const Setting& setting : group.settings) {
      if (const std::string& text = (value++)->value; !text.empty()) {
        setting.parse(text);
      }
    }
  }
  BOOST_CHECK(recipe_changes(recipe, parsed).empty());
  BOOST_CHECK_EQUAL(parsed.model.dropout, 0.1 + 0.2);
  BOOST_CHECK_EQUAL(parsed.seed, recipe.seed);
}

BOOST_AUTO_TEST_CASE(numbers_and_times_are_read_or_refused_never_guessed) {
  BOOST_CHECK_EQUAL(parse_integer("steps", "1e5", positive), 100'000);
  BOOST_CHECK_EQUAL(parse_duration("time-limit", "1.5h"), 5400);
  BOOST_CHECK_EQUAL(parse_duration("time-limit", "1:30:05"), 5405);
  BOOST_CHECK_EQUAL(parse_duration("time-limit", "2-00:00:01"), 172'801);
  CHECK_CONTAINS(test::error_of([] { parse_integer("steps", "1.000", positive); }), "whole number");
  CHECK_CONTAINS(test::error_of([] { parse_number("lr", "0,1", positive); }), "decimal point");
  CHECK_CONTAINS(test::error_of([] { parse_number("lr", "nan", positive); }), "must be a number");
  CHECK_CONTAINS(test::error_of([] { parse_duration("time-limit", "1:30"); }), "1:30:00");
}

BOOST_AUTO_TEST_SUITE_END()
