// Counts the launches, waits and memory traffic of a step of the large models, with the double in
// a mode that computes nothing.
// With --log_level=message this prints the counts, from which docs/gpu.md quotes.

#include <boost/test/unit_test.hpp>
#include <cstdlib>

#include "cuda_double/double.hpp"
#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/models/registry.hpp"
#include "lockstep/train/step.hpp"

using namespace lockstep;
using cuda_double::Counters;

namespace {

struct CountingGpu {
  World world;

  CountingGpu() {
    setenv("CUDA_DOUBLE_MIB", "81920", 1);
    cuda_double::only_counts() = true;
  }

  ~CountingGpu() {
    unsetenv("CUDA_DOUBLE_MIB");
    cuda_double::only_counts() = false;
  }

  // Of the second step: the first also captures the graphs.
  Counters count_step(Recipe recipe, Precision precision) {
    recipe.data.path = synthetic_bytes;
    recipe.data.synthetic_samples = 2 * recipe.batch;
    recipe.precision = precision;
    recipe.steps = 2;
    resolve(recipe);
    resolve_model(recipe.model);
    const TrainingPlan plan = open_plan(recipe);
    const ModelSpec& spec = plan.model.spec();
    ModelState state;
    state.parameters.resize(spec.parameter_floats);
    state.buffers.resize(spec.buffer_floats);
    state.slots.resize(optimizer_slots(recipe.optimizer).size());
    for (std::vector<float>& slot : state.slots) {
      slot.resize(spec.parameter_floats);
    }
    const std::unique_ptr<Device> gpu = make_cuda_device(world, {});
    gpu->load(spec, state);
    // As in the middle of a run. Nothing is computed, so no step could measure the magnitudes.
    std::vector<ParameterState> parameters;
    parameters.reserve(spec.parameters.size());
    for (const TensorSpec& parameter : spec.parameters) {
      parameters.push_back({.name = parameter.name, .updates = 100, .magnitude = 1});
    }
    Observer nobody;
    Stepper stepper({world, *gpu, recipe.batch / recipe.grain}, plan, nobody, {}, parameters);
    stepper.run(0);
    cuda_double::counters() = {};
    stepper.run(1);
    const Counters step = cuda_double::counters();

    BOOST_TEST_MESSAGE(fmt::format(
        "{} in {}: {} launches by the host, {} kernels, {} library calls, {} wait, {} allocations, "
        "{} to the GPU, {} back, {} on it",
        recipe.model.name, precision == Precision::fp32 ? "fp32" : "bf16", step.launches,
        step.kernels, step.library_calls, step.host_waits, step.allocations,
        bytes_text(step.bytes_to_device), bytes_text(step.bytes_to_host),
        bytes_text(step.bytes_on_device)));
    BOOST_CHECK_EQUAL(step.host_waits, 1);
    BOOST_CHECK_EQUAL(step.allocations, 0);
    BOOST_CHECK_LE(step.launches, 24);
    BOOST_CHECK_LT(step.bytes_to_host, 16 << 10);
    return step;
  }
};

constexpr int64_t gibibyte = int64_t{1} << 30;

}  // namespace

// The bounds lie a little above the measured counts, so that a lost fusion shows.
BOOST_FIXTURE_TEST_SUITE(cuda_counts, CountingGpu)

BOOST_AUTO_TEST_CASE(resnet50) {
  Recipe recipe = {.model = {.name = "resnet50", .classes = 1000},
                   .optimizer = {.momentum = 0.9},
                   .batch = 128,
                   .grain = 32};
  recipe.data.synthetic_shape = {3, 224, 224};
  const Counters fp32 = count_step(recipe, Precision::fp32);
  const Counters bf16 = count_step(recipe, Precision::bf16);
  BOOST_CHECK_LT(bf16.bytes_on_device, fp32.bytes_on_device * 6 / 10);
  BOOST_CHECK_LT(bf16.bytes_on_device, 44 * gibibyte);
  BOOST_CHECK_LT(bf16.bytes_to_device, 20 << 20);
  BOOST_CHECK_LT(bf16.kernels, 1650);
}

BOOST_AUTO_TEST_CASE(gpt2_124m) {
  Recipe recipe = {.model = {.name = "gpt", .text = {.vocabulary = 50257}},
                   .optimizer = {.kind = OptimizerKind::adamw},
                   .batch = 16,
                   .grain = 8};
  const Counters fp32 = count_step(recipe, Precision::fp32);
  const Counters bf16 = count_step(recipe, Precision::bf16);
  BOOST_CHECK_LT(bf16.bytes_on_device, fp32.bytes_on_device * 3 / 10);
  BOOST_CHECK_LT(bf16.bytes_on_device, 52 * gibibyte);
  BOOST_CHECK_LT(bf16.kernels, 500);
}

BOOST_AUTO_TEST_SUITE_END()
