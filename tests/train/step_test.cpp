#include "lockstep/train/step.hpp"

#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <cmath>

#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/checkpoint/state.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/models/registry.hpp"
#include "lockstep/train/evaluate.hpp"
#include "support/helpers.hpp"

using namespace lockstep;

namespace {

// Rows of one value each, in their order, with labels out of two classes or padding.
class OneColumn : public Dataset {
 public:
  OneColumn(std::vector<float> values, std::vector<int32_t> labels)
      : values_(std::move(values)),
        labels_(std::move(labels)),
        info_{.samples = std::ssize(values_),
              .schema = {{.name = samples_field, .shape = {1}}},
              .classes = 2} {}

  const DataInfo& info() const override { return info_; }
  std::vector<std::string> places(const GrainSpan& span) const override {
    return std::vector<std::string>(span.samples, "a sample");
  }
  std::string fingerprint() const override { return ""; }

  Grain read(const GrainSpan& span) const override {
    Grain grain = {
        span,
        {Tensor::zeros(DType::f32, {span.samples, 1}), Tensor::zeros(DType::i32, {span.samples})}};
    std::copy_n(values_.begin() + span.first, span.samples, grain.inputs[0].as<float>().begin());
    std::copy_n(labels_.begin() + span.first, span.samples, grain.inputs[1].as<int32_t>().begin());
    return grain;
  }

 private:
  std::vector<float> values_;
  std::vector<int32_t> labels_;
  DataInfo info_;
};

struct Warnings : Observer {
  std::string text;
  void warn(const std::string& warning) override { text += warning + "\n"; }
};

struct Trial {
  World world;
  TrainingPlan plan;
  std::unique_ptr<Device> device;
  RankContext context;
  Warnings warnings;
  std::optional<Stepper> stepper;

  Trial(TrainingPlan to_train, const ModelState& start, int threads, int64_t grains_in_flight)
      : plan(std::move(to_train)),
        device(make_cpu_device(world, threads)),
        context{world, *device, grains_in_flight} {
    const ModelSpec& spec = plan.model.spec();
    const std::vector<SlotSpec> slots = optimizer_slots(plan.recipe.optimizer);
    const ModelState weights = start.parameters.empty() ? plan.model.initial_state() : start;
    device->allocate(spec, {spec, {slots.size()}});
    load_state(world, *device, spec, slots, name_weights(spec, weights));
    stepper.emplace(context, plan, warnings);
  }

  ModelState state() const {
    ModelState stored;
    device->store(stored);
    return stored;
  }

  float weight() const { return state().parameters[0]; }

  float gradient() const {
    std::vector<float> stored;
    device->store_gradient(stored);
    return stored[0];
  }
};

// One linear layer from zero weights, by plain SGD. Its logits are equal, so a sample of class 0
// with value x has loss ln 2, and moves the first weight by rate * x / 2.
Trial linear_trial(std::vector<float> values, std::vector<int32_t> labels, Recipe recipe) {
  recipe.lr.lr = recipe.lr.lr < 0 ? 1 : recipe.lr.lr;
  resolve(recipe);
  TrainingPlan plan =
      make_plan(recipe, std::make_unique<OneColumn>(std::move(values), std::move(labels)));
  const ModelState zeros = {std::vector<float>(plan.model.spec().parameter_floats)};
  return {std::move(plan), zeros, 2, 0};
}

}  // namespace

BOOST_AUTO_TEST_SUITE(step)

// Grains of 1, 9 and 0 targets. A mean of the grains' means would give (5.5 + 0.5) / 2.
BOOST_AUTO_TEST_CASE(the_mean_is_over_all_targets_and_padding_adds_nothing) {
  std::vector<float> values(27, 1);
  std::vector<int32_t> labels(27, -1);
  values[0] = 11;
  labels[0] = 0;
  std::fill_n(labels.begin() + 9, 9, 0);
  Trial trial = linear_trial(values, labels, {.batch = 27, .grain = 9});
  const StepReport report = trial.stepper->run(0);
  BOOST_CHECK_CLOSE(report.loss, std::log(2), 1e-5);
  BOOST_CHECK_CLOSE(trial.weight(), (5.5 + 9 * 0.5) / 10, 1e-4);
  BOOST_CHECK_CLOSE(report.gradient_norm, std::sqrt(2 * (1 + 0.25)), 1e-4);
}

BOOST_AUTO_TEST_CASE(a_batch_of_nothing_but_padding_changes_nothing) {
  Trial trial = linear_trial({1, 2}, {-1, -1}, {.batch = 2});
  BOOST_CHECK_EQUAL(trial.stepper->run(0).loss, 0);
  BOOST_CHECK_EQUAL(trial.weight(), 0);
}

BOOST_AUTO_TEST_CASE(the_short_last_batch_is_divided_by_its_own_size) {
  Trial trial = linear_trial({0, 0, 0, 0, 0, 0, 0, 0, 3, 5}, {0, 1, 0, 1, 0, 1, 0, 1, 0, 0},
                             {.batch = 4, .grain = 3});
  BOOST_CHECK_EQUAL(trial.plan.batches.total_steps(), 3);
  trial.stepper->run(0);
  trial.stepper->run(1);
  BOOST_CHECK_EQUAL(trial.stepper->run(2).samples, 2);
  BOOST_CHECK_CLOSE(trial.weight(), (1.5 + 2.5) / 2, 1e-4);
}

BOOST_AUTO_TEST_CASE(gradients_of_any_size_are_exact_from_the_first_step) {
  for (const float size : {1e-28F, 1e-11F, 1.0F, 4e12F, 1e30F}) {
    // The bias's gradient is of the order of 1 throughout.
    Trial trial = linear_trial({size, 3 * size}, {0, 0}, {.batch = 2, .grain = 1});
    trial.stepper->run(0);
    BOOST_CHECK_CLOSE(trial.weight(), size, 1e-4);
    BOOST_CHECK_EQUAL(trial.stepper->repeated_steps(), 0);
    BOOST_CHECK_EQUAL(trial.warnings.text, "");
  }
}

// The weights stay at zero, so the first weight's gradient is minus half the mean of the values.
BOOST_AUTO_TEST_CASE(no_jump_up_or_down_costs_precision) {
  RandomSequence random(8);
  std::vector<float> values(120);
  for (size_t i = 0; i < values.size(); i += 2) {
    const int exponent = static_cast<int>(random.below(180)) - 90;
    values[i] = random.below(4) == 0 ? 0 : std::ldexp(random.uniform(1, 2), exponent);
    values[i + 1] = random.below(6) == 0 ? 0 : std::ldexp(random.uniform(1, 2), exponent);
  }
  Trial trial = linear_trial(values, std::vector<int32_t>(values.size()),
                             {.lr = {.lr = 0}, .batch = 2, .grain = 1});
  for (int64_t step = 0; step < 60; ++step) {
    trial.stepper->run(step);
    BOOST_CHECK_CLOSE(trial.gradient(), -(values[2 * step] + values[2 * step + 1]) / 4, 2e-3);
  }
  BOOST_CHECK_GT(trial.stepper->repeated_steps(), 0);
  BOOST_CHECK_EQUAL(trial.warnings.text, "");
}

BOOST_AUTO_TEST_CASE(a_collapse_and_then_a_hard_batch_repeat_no_step) {
  std::vector<float> values;
  values.reserve(101);
  for (int step = 0; step < 100; ++step) {
    values.push_back(std::ldexp(1.3F, -std::min(step, 18)));
  }
  values.push_back(1.3F);
  Trial trial =
      linear_trial(values, std::vector<int32_t>(values.size()), {.lr = {.lr = 0}, .batch = 1});
  for (int64_t step = 0; step < std::ssize(values); ++step) {
    trial.stepper->run(step);
    BOOST_CHECK_CLOSE(trial.gradient(), -values[step] / 2, 1e-4);
  }
  BOOST_CHECK_EQUAL(trial.stepper->repeated_steps(), 0);
}

// The logits are x and 0, so the gradient falls to e^-x.
BOOST_AUTO_TEST_CASE(learned_batches_between_hard_ones_repeat_no_step) {
  std::vector<float> values(90, 60);
  values[0] = values[3] = values[89] = 0.5F;
  Trial trial =
      linear_trial(values, std::vector<int32_t>(values.size()), {.lr = {.lr = 0}, .batch = 1});
  ModelState state = trial.state();
  state.parameters[0] = 1;
  trial.device->replace(state);
  for (int64_t step = 0; step < std::ssize(values); ++step) {
    trial.stepper->run(step);
  }
  BOOST_CHECK_CLOSE(trial.gradient(), -0.5 / (1 + std::exp(0.5)), 1e-4);
  BOOST_CHECK_EQUAL(trial.stepper->repeated_steps(), 0);
}

// While a norm's bias is zero, the next norm cancels its weight, whose gradient is then only noise.
BOOST_AUTO_TEST_CASE(the_first_steps_of_a_mobilenet_are_not_repeated) {
  Recipe recipe = {.model = {.name = "mobilenet_v1", .vision = {.width_multiplier = 0.25}},
                   .data = {.path = "synthetic", .synthetic_shape = {3, 64, 64}},
                   .batch = 8,
                   .grain = 4,
                   .steps = 4};
  resolve(recipe);
  resolve_model(recipe.model);
  Trial trial(open_plan(recipe), {}, 1, 0);
  for (int64_t step = 0; step < 4; ++step) {
    trial.stepper->run(step);
  }
  BOOST_CHECK_EQUAL(trial.stepper->repeated_steps(), 0);
}

BOOST_AUTO_TEST_CASE(a_change_of_the_gradient_factor_repeats_no_step) {
  Recipe recipe = {.lr = {.lr = 0}, .batch = 1};
  recipe.gradient_factors = {{.pattern = "*.weight", .factor = 1e-15, .from = 1},
                             {.pattern = "*.weight", .factor = 1e6, .from = 2}};
  Trial trial = linear_trial({3, 3, 3}, {0, 0, 0}, recipe);
  int64_t step = 0;
  for (const double factor : {1.0, 1e-15, 1e6}) {
    trial.stepper->run(step++);
    BOOST_CHECK_CLOSE(trial.gradient(), -1.5 * factor, 1e-4);
  }
  BOOST_CHECK_EQUAL(trial.stepper->repeated_steps(), 0);
}

BOOST_AUTO_TEST_CASE(a_layer_behind_one_that_starts_at_zero_repeats_no_step) {
  Recipe recipe = {.model = {.hidden = {6}}, .lr = {.lr = 1e-14, .warmup_steps = 5}, .batch = 2};
  recipe.steps = 8;
  resolve(recipe);
  TrainingPlan plan =
      make_plan(recipe, std::make_unique<OneColumn>(std::vector<float>{1, -2}, std::vector{0, 1}));
  ModelState start = plan.model.initial_state();
  std::ranges::fill(tensor_in(start, plan.model.spec(), "fc2.weight"), 0);
  Trial trial(std::move(plan), start, 1, 0);
  for (int64_t step = 0; step < 8; ++step) {
    trial.stepper->run(step);
    BOOST_CHECK_EQUAL(trial.stepper->parameters()[0].magnitude > 0, step >= 2);
  }
  BOOST_CHECK_LT(trial.stepper->parameters()[0].magnitude, 1e-13);
  BOOST_CHECK_EQUAL(trial.stepper->repeated_steps(), 0);
}

// With both averages at zero, Adam's first update has the size of the rate. A late one is
// 0.1 / sqrt(0.001) times that.
BOOST_AUTO_TEST_CASE(each_tensor_counts_its_own_updates_and_is_found_by_name) {
  Recipe recipe = {.optimizer = {.kind = OptimizerKind::adam}, .lr = {.lr = 1}, .batch = 1};
  resolve(recipe);
  TrainingPlan plan =
      make_plan(recipe, std::make_unique<OneColumn>(std::vector<float>{1}, std::vector{0}));
  const std::vector<float> zeros(plan.model.spec().parameter_floats);
  Trial trial(std::move(plan), {zeros, {}, {zeros, zeros}}, 1, 0);
  trial.stepper.emplace(trial.context, trial.plan, trial.warnings, LossScale{},
                        std::vector<ParameterState>{{"fc1.bias", 50'000}, {"frozen.weight", 7}});
  trial.stepper->run(0);
  const int64_t bias = trial.plan.model.spec().parameters[1].offset;
  BOOST_CHECK_CLOSE(trial.weight(), 1, 1e-3);
  BOOST_CHECK_CLOSE(trial.state().parameters[bias], std::sqrt(10), 1e-3);
  const std::vector<ParameterState>& states = trial.stepper->parameters();
  BOOST_REQUIRE_EQUAL(states.size(), 2);
  BOOST_CHECK_EQUAL(states[0].updates, 1);
  BOOST_CHECK_EQUAL(states[1].updates, 50'001);
}

BOOST_AUTO_TEST_CASE(the_loss_scale_moves_no_magnitude_and_a_skipped_step_is_no_update) {
  Trial trial = linear_trial(
      {1000, 1000, 1000, 1000}, {0, 0, 0, 0},
      {.lr = {.lr = 0}, .batch = 1, .precision = Precision::fp16, .loss_scale = 0x1p18});
  for (int64_t step = 0; step < 4; ++step) {
    BOOST_CHECK_EQUAL(trial.stepper->run(step).skipped, step < 2);
    const ParameterState& weight = trial.stepper->parameters()[0];
    BOOST_CHECK_EQUAL(weight.updates, std::max<int64_t>(step - 1, 0));
    BOOST_CHECK_EQUAL(weight.magnitude, step < 2 ? 0 : 500);
  }
  BOOST_CHECK_EQUAL(trial.stepper->repeated_steps(), 0);
}

BOOST_AUTO_TEST_CASE(a_mean_square_that_overflows_leaves_the_weight_as_it_is) {
  const UpdateRule rule =
      update_rule({.kind = OptimizerKind::adam, .beta2 = 0.999, .epsilon = 1}, 1, 0);
  float weight = 2;
  float mean = 0;
  float square = 0;
  for (const float gradient : {1e30F, 1.0F}) {
    std::get<Adam>(rule)(weight, gradient, 0, mean, square);
  }
  BOOST_CHECK_EQUAL(weight, 2);
}

BOOST_AUTO_TEST_CASE(a_value_that_is_not_finite_stops_the_step_and_changes_no_state) {
  for (const float bad : {NAN, INFINITY}) {
    Trial trial = linear_trial({1, bad, 2}, {0, 0, 1}, {.batch = 3, .grain = 1});
    CHECK_CONTAINS(test::error_of([&] { trial.stepper->run(0); }, ExitCode::diverged),
                   "diverged in step 1");
    BOOST_CHECK_EQUAL(trial.weight(), 0);
  }
}

BOOST_AUTO_TEST_CASE(threads_micro_batches_and_validation_change_no_bit) {
  RandomSequence random(5);
  for (int round = 0; round < 6; ++round) {
    Recipe recipe = {
        .model = {.name = round % 2 == 0 ? "cnn" : "mlp", .hidden = {9}, .dropout = 0.2},
        .optimizer = {.kind = static_cast<OptimizerKind>(round % 5), .clip_norm = 1},
        .seed = round,
        .batch = 5 + random.below(12),
        .grain = 1 + random.below(5)};
    recipe.data.path = "synthetic";
    recipe.data.synthetic_samples = 20 + random.below(9);
    recipe.data.synthetic_shape = {2, 6, 5};
    resolve(recipe);
    Trial plain(open_plan(recipe), {}, 1, 1);
    Trial other(open_plan(recipe), {}, 2 + static_cast<int>(random.below(3)), 2 + random.below(5));
    Evaluator evaluator(other.context, other.plan.model, *other.plan.data);
    for (int64_t step = 0; step < 6; ++step) {
      BOOST_CHECK_EQUAL(plain.stepper->run(step).loss, other.stepper->run(step).loss);
      BOOST_CHECK_EQUAL(evaluator.run()->samples, recipe.data.synthetic_samples);
    }
    BOOST_CHECK(plain.state().parameters == other.state().parameters);
    BOOST_CHECK(plain.state().buffers == other.state().buffers);
    BOOST_CHECK(plain.state().slots == other.state().slots);
  }
}

BOOST_AUTO_TEST_CASE(cnn_has_pytorchs_parameter_count_and_initial_range) {
  const Model model = make_model({.model = {.name = "cnn", .hidden = {128}}}, {{1, 28, 28}, {10}});
  BOOST_CHECK_EQUAL(model.spec().parameter_count(), 421'738);
  const TensorSpec& fc1 = model.spec().parameters[6];
  const ModelState state = model.initial_state();
  const auto [low, high] =
      std::ranges::minmax(std::span(state.parameters).subspan(fc1.offset, fc1.size()));
  BOOST_CHECK_EQUAL(fc1.name, "fc1.weight");
  BOOST_CHECK_CLOSE(low, -1 / 56.0, 0.01);
  BOOST_CHECK_CLOSE(high, 1 / 56.0, 0.01);
}

BOOST_AUTO_TEST_SUITE_END()
