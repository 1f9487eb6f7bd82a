// Whole steps through the double: their bits, their memory, and what they ask of the host.

#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <cmath>
#include <cstdlib>

#include "cuda_double/double.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/backend/sums.hpp"
#include "lockstep/core/random.hpp"
#include "support/helpers.hpp"

using namespace lockstep;

namespace {

constexpr int64_t width = 300;

// Its gradients and statistics are single products of the input, so every back end gets the same
// bits. Input 0 is {width}; input 1 is ballast that only takes memory.
struct Toy {
  ModelSpec spec;
  ModelState state;
  std::vector<Grain> grains;

  explicit Toy(int64_t grain_count, int64_t ballast = 1) : grains(grain_count) {
    spec.add_parameter("decays", {width});
    spec.add_parameter("does not", {width});
    spec.parameters[1].decays = false;
    const int64_t mean = spec.add_buffer("mean", {width}).offset;
    const int64_t variance = spec.add_buffer("variance", {width}).offset;
    spec.moments.push_back({mean, variance, width, spec.totals});
    spec.totals += moment_totals(width);
    state.parameters.resize(spec.parameter_floats);
    state.buffers.resize(spec.buffer_floats);
    state.slots.assign(2, state.parameters);
    RandomSequence random(6);
    const auto draw = [&] { return random.uniform(-1, 1); };
    for (const TensorSpec& parameter : spec.parameters) {
      std::generate_n(&state.parameters[parameter.offset], width, draw);
    }
    for (Grain& grain : grains) {
      grain.inputs = {Tensor::zeros(DType::f32, {width}), Tensor::zeros(DType::f32, {ballast})};
      std::ranges::generate(grain.inputs[0].as<float>(), draw);
    }
  }

  Graph graph() const {
    Graph graph;
    const ValueId x = graph.add_input({width}, DType::f32);
    graph.add_input(grains[0].inputs[1].shape, DType::f32);
    for (int i = 0; i < 2; ++i) {
      const int64_t offset = spec.parameters[i].offset;
      const ValueId weights = graph.add_weights({width}, Region::parameters, offset);
      graph.add_node(AddGradient{i, offset},
                     {graph.apply(Elementwise{Multiply{}}, {x, weights}, "")}, "");
    }
    graph.add_node(AddTotal{loss_total}, {x}, "");
    graph.add_node(AddMoments{common_totals, 3}, {x, graph.apply(Elementwise{Relu{}}, {x}, "")},
                   "");
    return graph;
  }

  void run(Device& device, Program& program, size_t micro_batch) const {
    for (size_t first = 0; first < grains.size(); first += micro_batch) {
      std::vector<GrainJob> jobs;
      for (size_t i = first; i < std::min(first + micro_batch, grains.size()); ++i) {
        jobs.push_back({&program, &grains[i]});
      }
      device.run(jobs);
    }
  }

  StepSums step(Device& device, Program& program, size_t micro_batch,
                const OptimizerRecipe& optimizer = {}, int64_t number = 0) const {
    // Coarse enough to round, and different for each tensor and step.
    const double quantum = std::ldexp(1.0, -20 - static_cast<int>(number));
    device.begin({.step = number, .quantum_by_parameter = {quantum, quantum / 32}});
    run(device, program, micro_batch);
    StepSums sums = device.finish();
    device.update({{{update_rule(optimizer, 0.1, number)}}, 0.5F, 0.01F});
    return sums;
  }

  ModelState trained(Device& device, size_t micro_batch, const OptimizerRecipe& optimizer) const {
    device.load(spec, state);
    const std::unique_ptr<Program> program = device.compile(graph());
    for (int64_t number = 0; number < 3; ++number) {
      step(device, *program, micro_batch, optimizer, number);
    }
    ModelState result;
    device.store(result);
    return result;
  }
};

bool same(const ModelState& a, const ModelState& b) {
  return a.parameters == b.parameters && a.buffers == b.buffers && a.slots == b.slots;
}

struct Devices {
  World world;
  std::unique_ptr<Device> cpu = make_cpu_device(world, 1);
  std::unique_ptr<Device> gpu = make_cuda_device(world, {});

  ~Devices() { unsetenv("CUDA_DOUBLE_MIB"); }

  std::unique_ptr<Program> load(const Toy& toy) const {
    gpu->load(toy.spec, toy.state);
    return gpu->compile(toy.graph());
  }
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(cuda_step, Devices)

BOOST_AUTO_TEST_CASE(every_optimizer_and_the_running_statistics_give_the_bits_of_the_cpu) {
  const Toy toy(3);
  for (const OptimizerKind kind : {OptimizerKind::sgd, OptimizerKind::adam, OptimizerKind::adamw,
                                   OptimizerKind::rmsprop, OptimizerKind::rmsprop_tf}) {
    // With no epsilon, a rule makes NaNs of the padding unless it is kept away from it.
    for (const auto& [momentum, epsilon] : {std::pair(0.0, 1e-8), {0.9, 0.0}}) {
      const OptimizerRecipe recipe = {kind, momentum, false, 0.9, 0.99, epsilon};
      const ModelState expected = toy.trained(*cpu, 3, recipe);
      BOOST_CHECK(!same(expected, toy.state));
      BOOST_CHECK(same(toy.trained(*gpu, 3, recipe), expected));
    }
  }
}

BOOST_AUTO_TEST_CASE(any_micro_batch_gives_the_same_bits) {
  const Toy toy(19);
  const ModelState expected = toy.trained(*cpu, 19, {});
  for (const size_t micro_batch : {1, 3, 8, 19}) {
    BOOST_CHECK(same(toy.trained(*gpu, micro_batch, {}), expected));
  }
}

BOOST_AUTO_TEST_CASE(either_transport_gives_the_same_bits_to_a_rank_alone) {
  const Toy toy(2);
  const int64_t collectives = cuda_double::counters().collectives;
  for (const Transport transport : {Transport::nccl, Transport::mpi}) {
    const auto linked = make_cuda_device(world, {transport, false, true});
    BOOST_CHECK(same(toy.trained(*linked, 2, {}), toy.trained(*cpu, 2, {})));
  }
  BOOST_CHECK_EQUAL(cuda_double::counters().collectives - collectives, 3 * 4);
}

BOOST_AUTO_TEST_CASE(a_step_waits_once_allocates_nothing_and_launches_one_graph_a_grain) {
  const Toy toy(12);
  const auto program = load(toy);
  toy.step(*gpu, *program, 5);
  const cuda_double::Counters before = cuda_double::counters();
  toy.step(*gpu, *program, 5);
  const cuda_double::Counters& after = cuda_double::counters();
  BOOST_CHECK_EQUAL(after.host_waits - before.host_waits, 1);
  BOOST_CHECK_EQUAL(after.allocations - before.allocations, 0);
  BOOST_CHECK_EQUAL(after.graph_launches - before.graph_launches, 12);
  BOOST_CHECK_LT(after.bytes_to_host - before.bytes_to_host, 1024);
}

BOOST_AUTO_TEST_CASE(a_nan_in_any_lane_reaches_the_largest_magnitude_and_the_totals) {
  for (const int64_t place : {0, 31, 77, 299}) {
    Toy toy(2);
    toy.grains[1].inputs[0].as<float>()[place] = NAN;
    const StepSums sums = toy.step(*gpu, *load(toy), 2);
    BOOST_CHECK(std::isnan(sums.largest[0]));
    BOOST_CHECK_GT(sums.totals[not_finite_total], 0);
  }
}

BOOST_AUTO_TEST_CASE(a_larger_program_in_mid_step_moves_the_memory_under_an_earlier_one) {
  const Toy small(3);
  const Toy large(3, 1 << 16);
  const auto first = load(small);
  const double loss = small.step(*gpu, *first, 3).totals[loss_total];
  gpu->begin({});
  small.run(*gpu, *first, 3);
  const auto second = gpu->compile(large.graph());
  large.run(*gpu, *second, 3);
  small.run(*gpu, *first, 3);
  BOOST_CHECK_CLOSE(gpu->finish().totals[loss_total], 3 * loss, 1e-12);
}

BOOST_AUTO_TEST_CASE(as_many_grains_fly_as_fit_in_memory_and_more_take_turns) {
  const Toy toy(4, 5 << 20);  // 20 MiB each, and a worker has 32 more for cuBLAS
  BOOST_CHECK_EQUAL(load(toy)->default_grains_in_flight(), 8);
  setenv("CUDA_DOUBLE_MIB", "160", 1);
  BOOST_CHECK_EQUAL(load(toy)->default_grains_in_flight(), 2);
  BOOST_CHECK(same(toy.trained(*gpu, 4, {}), toy.trained(*cpu, 4, {})));
}

BOOST_AUTO_TEST_CASE(what_cannot_fit_is_refused_with_the_sizes) {
  setenv("CUDA_DOUBLE_MIB", "48", 1);
  Toy toy(1, 5 << 20);
  CHECK_CONTAINS(test::error_of([&] { load(toy); }),
                 "a grain of 300 needs 20.0 MiB of GPU memory, but 12.9 MiB is left");
  toy.spec.add_parameter("large", {1 << 20});
  toy.state.parameters.resize(toy.spec.parameter_floats);
  CHECK_CONTAINS(test::error_of([&] { load(toy); }), "gradient need 24.1 MiB of GPU memory");
}

BOOST_AUTO_TEST_CASE(a_long_pass_reuses_its_pinned_memory) {
  Toy toy(1, 8 << 20);  // 32 MiB
  const auto program = load(toy);
  const auto pass = [&](int grains) {
    gpu->begin({});
    for (int i = 0; i < grains; ++i) {
      std::ranges::fill(toy.grains[0].inputs[0].as<float>(), static_cast<float>(i));
      toy.run(*gpu, *program, 1);
    }
    return gpu->finish().totals[loss_total];
  };
  pass(16);
  const int64_t allocations = cuda_double::counters().allocations;
  BOOST_CHECK_EQUAL(pass(20), width * 19 * 20 / 2);
  BOOST_CHECK_EQUAL(cuda_double::counters().allocations, allocations);
}

BOOST_AUTO_TEST_CASE(each_run_of_parameters_gets_its_own_rule) {
  const Toy toy(2);
  const int64_t edge = toy.spec.parameters[1].offset;
  ModelState states[2];
  for (Device* device : {cpu.get(), gpu.get()}) {
    device->load(toy.spec, toy.state);
    const auto program = device->compile(toy.graph());
    device->begin({});
    toy.run(*device, *program, 2);
    device->finish();
    device->update({{{PlainSgd{0}, 0, edge}, {PlainSgd{0.5F}, edge}}});
    device->store(states[device == gpu.get() ? 1 : 0]);
  }
  BOOST_CHECK(same(states[0], states[1]));
  BOOST_CHECK_EQUAL(states[1].parameters[edge / 2], toy.state.parameters[edge / 2]);
  BOOST_CHECK_NE(states[1].parameters[edge], toy.state.parameters[edge]);
}

BOOST_AUTO_TEST_CASE(a_tap_costs_a_launch_only_while_taps_are_on) {
  const Toy toy(1);
  const auto plain = load(toy);
  Graph graph = toy.graph();
  graph.outputs = {graph.apply(ActivationStats{}, {graph.inputs[0]}, "")};
  const auto tapped = gpu->compile(graph);
  const auto kernels = [&](Program& program, StatsScope stats) {
    const int64_t before = cuda_double::counters().kernels;
    gpu->begin({.stats = stats});
    toy.run(*gpu, program, 1);
    gpu->finish();
    return cuda_double::counters().kernels - before;
  };
  const int64_t without = kernels(*plain, StatsScope::off);
  BOOST_CHECK_EQUAL(kernels(*tapped, StatsScope::centre), without + 1);
  BOOST_CHECK_EQUAL(kernels(*tapped, StatsScope::off), without);
}

BOOST_AUTO_TEST_CASE(every_instruction_gets_a_time) {
  const Toy toy(1);
  const auto program = load(toy);
  gpu->begin({});
  const std::vector<double> seconds = gpu->time_instructions(*program, toy.grains[0]);
  BOOST_CHECK_EQUAL(seconds.size(), program->schedule().instructions.size());
  BOOST_CHECK_GT(std::ranges::min(seconds), 0);
}

BOOST_AUTO_TEST_SUITE_END()
