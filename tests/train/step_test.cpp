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
class Column : public Dataset {
 public:
  Column(std::vector<float> values, std::vector<int32_t> labels)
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
    device->load(plan.model.spec(),
                 start.parameters.empty() ? first_weights(plan.model, plan.recipe).state : start);
    stepper.emplace(context, plan, warnings);
  }

  ModelState state() const {
    ModelState stored;
    device->store(stored);
    return stored;
  }

  float weight() const { return state().parameters[0]; }
};

// One linear layer from zero weights, by plain SGD. Its logits are equal, so a sample of class 0
// with value x has loss ln 2, and moves the first weight by rate * x / 2.
Trial linear_trial(std::vector<float> values, std::vector<int32_t> labels, Recipe recipe) {
  recipe.lr.lr = recipe.lr.lr < 0 ? 1 : recipe.lr.lr;
  resolve(recipe);
  TrainingPlan plan =
      make_plan(recipe, std::make_unique<Column>(std::move(values), std::move(labels)));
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

BOOST_AUTO_TEST_CASE(a_gradient_beyond_the_integer_range_is_summed_again_and_reported) {
  Trial trial = linear_trial({4e12F, -1e12F, 7, 7}, {0, 0, 0, 1}, {.batch = 2, .grain = 1});
  trial.stepper->run(0);
  BOOST_CHECK_CLOSE(trial.weight(), 0.75e12, 1e-4);
  CHECK_CONTAINS(trial.warnings.text, "step 1: a gradient of 1e+12 is too large");
  BOOST_CHECK_EQUAL(trial.stepper->run(1).samples, 2);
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

BOOST_AUTO_TEST_CASE(a_gradient_near_the_quantum_is_reported_once) {
  Trial trial = linear_trial({1e-11F, 1e-11F}, {0, 0}, {.batch = 1});
  trial.stepper->run(0);
  const std::string first = trial.warnings.text;
  trial.stepper->run(1);
  CHECK_CONTAINS(first, "the whole gradient of fc1.weight");
  BOOST_CHECK_EQUAL(trial.warnings.text, first);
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
    Evaluator evaluator(other.context, other.plan.model, *other.plan.data, recipe.grain);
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
