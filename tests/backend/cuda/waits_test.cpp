// What a step asks of the host while the default monitor is on: waits, downloads and allocations.
// With --log_level=message this prints the counts.

#include <boost/test/unit_test.hpp>
#include <cstdlib>

#include "cuda_double/double.hpp"
#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/models/registry.hpp"
#include "lockstep/train/trainer.hpp"

using namespace lockstep;

namespace {

// The double computes nothing while this lives.
struct MonitoredGpu {
  World world;

  MonitoredGpu() {
    setenv("CUDA_DOUBLE_MIB", "81920", 1);
    cuda_double::only_counts() = true;
  }

  ~MonitoredGpu() {
    unsetenv("CUDA_DOUBLE_MIB");
    cuda_double::only_counts() = false;
  }

  void check_steps(Recipe recipe) {
    recipe.data.path = "synthetic";
    recipe.data.synthetic_samples = recipe.batch;
    recipe.precision = Precision::bf16;
    recipe.steps = 200;
    resolve(recipe);
    resolve_model(recipe.model);
    const TrainingPlan plan = open_plan(recipe);
    const ModelSpec& spec = plan.model.spec();
    const std::unique_ptr<Device> gpu = make_cuda_device(world, {});
    gpu->load(spec,
              {std::vector<float>(spec.parameter_floats), std::vector<float>(spec.buffer_floats)});
    // As in the middle of a run. Nothing is computed, so no step could measure the magnitudes.
    RunState run = {RunFolder("")};
    for (const TensorSpec& parameter : spec.parameters) {
      run.record.parameters.push_back({.name = parameter.name, .updates = 100, .magnitude = 1});
    }
    Observer nobody;
    const LoopOptions defaults;
    Trainer trainer({world, *gpu}, plan, nullptr, defaults, run, nobody);
    const auto run_step = [&](int64_t step) {
      run.record.step = step - 1;
      cuda_double::counters() = {};
      return trainer.step();
    };
    const auto check_counts = [&](const char* kind, int64_t waits) {
      const cuda_double::Counters& counts = cuda_double::counters();
      BOOST_TEST_MESSAGE(fmt::format("{}, a {} step: {}, {} back", recipe.model.name, kind,
                                     counted(counts.host_waits, "wait"),
                                     bytes_text(counts.bytes_to_host)));
      BOOST_CHECK_EQUAL(counts.host_waits, waits);
      BOOST_CHECK_EQUAL(counts.allocations, 0);
      BOOST_CHECK_LT(counts.bytes_to_host, 64 << 10);
    };
    // These capture the graphs, with and without the layers' statistics.
    run_step(64);
    run_step(65);

    run_step(66);
    check_counts("plain", 1);
    run_step(128);
    check_counts("sampled", 1);
    BOOST_CHECK_GT(run.record.alerts.spreads.size(), 0);
    // The statistics follow the update, whose scale the host computes after the first wait.
    const StepReport report = run_step(200);
    check_counts("monitored", 2);
    BOOST_CHECK_EQUAL(report.parameters.size(), spec.parameters.size());
    BOOST_CHECK_GT(report.activations.size(), 0);
  }
};

// Runs grains whose output is their number, one at a time, and returns how often the host waited.
int64_t waits_for_deferred_outputs(int grains, int64_t ballast_floats) {
  World world;
  const std::unique_ptr<Device> gpu = make_cuda_device(world, {});
  gpu->load({}, {});
  Graph graph;
  const ValueId number = graph.add_input({1}, DType::f32);
  graph.add_input({ballast_floats}, DType::f32);
  graph.outputs = {graph.apply(Elementwise{Relu{}}, {number}, "")};
  const std::unique_ptr<Program> program = gpu->compile(graph);
  Grain grain;
  grain.inputs.push_back(Tensor::zeros(DType::f32, {1}));
  grain.inputs.push_back(Tensor::zeros(DType::f32, {ballast_floats}));

  GrainOutputs outputs;
  cuda_double::counters() = {};
  gpu->begin({.defers_outputs = true});
  for (int i = 1; i <= grains; ++i) {
    grain.inputs[0].as<float>()[0] = static_cast<float>(i);
    const GrainJob job = {program.get(), &grain, &outputs.emplace_back()};
    gpu->run({&job, 1});
  }
  gpu->finish();
  for (int i = 1; i <= grains; ++i) {
    BOOST_CHECK_EQUAL(outputs[i - 1].at(0).as<float>()[0], i);
  }
  return cuda_double::counters().host_waits;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(cuda_waits)

BOOST_FIXTURE_TEST_CASE(resnet50, MonitoredGpu) {
  Recipe recipe = {.model = {.name = "resnet50", .classes = 1000}, .batch = 128, .grain = 32};
  recipe.data.synthetic_shape = {3, 224, 224};
  check_steps(recipe);
}

BOOST_FIXTURE_TEST_CASE(gpt2_124m, MonitoredGpu) {
  check_steps({.model = {.name = "gpt", .text = {.vocabulary = 50257}}, .batch = 16, .grain = 8});
}

BOOST_AUTO_TEST_CASE(deferred_outputs_arrive_with_the_wait_of_finish) {
  BOOST_CHECK_EQUAL(waits_for_deferred_outputs(5, 1), 1);
}

BOOST_AUTO_TEST_CASE(deferred_outputs_survive_the_reuse_of_pinned_memory) {
  BOOST_CHECK_EQUAL(waits_for_deferred_outputs(18, 8 << 20), 2);  // 576 MiB
}

BOOST_AUTO_TEST_SUITE_END()
