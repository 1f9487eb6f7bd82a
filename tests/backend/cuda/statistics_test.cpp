// The monitor's statistics of parameters, through the double, against the CPU's.

#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <cfloat>
#include <cmath>
#include <functional>

#include "cuda_double/double.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/core/random.hpp"

using namespace lockstep;

namespace {

// Parameters whose gradients are the grain's inputs, so both back ends make the same update.
struct MeasuredModel {
  ModelSpec spec;
  ModelState state;
  Grain grain;
  std::vector<StatisticsRequest> requests;

  explicit MeasuredModel(const std::vector<std::vector<float>>& tensors)
      : requests(tensors.size()) {
    RandomSequence random(3);
    for (const std::vector<float>& values : tensors) {
      const TensorSpec& parameter =
          spec.add_parameter(std::to_string(spec.parameters.size()), {std::ssize(values)});
      state.parameters.resize(spec.parameter_floats);
      std::ranges::copy(values, state.parameters.begin() + parameter.offset);
      Tensor& gradient = grain.inputs.emplace_back(Tensor::zeros(DType::f32, parameter.shape));
      std::ranges::generate(gradient.as<float>(), [&] { return random.uniform(-1, 1); });
    }
  }

  // Loads the model, marks its parameters, and sums its gradient.
  void start_step(Device& device) const {
    Graph graph;
    for (int i = 0; i < std::ssize(spec.parameters); ++i) {
      const TensorSpec& parameter = spec.parameters[i];
      const ValueId gradient = graph.add_input(parameter.shape, DType::f32);
      graph.add_node(AddGradient{i, parameter.offset}, {gradient}, "");
    }
    device.load(spec, state);
    const std::unique_ptr<Program> program = device.compile(graph);
    const GrainJob job = {program.get(), &grain};
    device.mark_parameters();
    device.begin({});
    device.run({&job, 1});
    device.finish();
  }
};

void sgd_update(Device& device) {
  device.update({{{PlainSgd{0.25F}}}});
}

// The CPU adds the squares in fp32, which keeps 6 digits.
void check_same_sum(double got, double expected) {
  if (std::isfinite(expected)) {
    BOOST_CHECK_CLOSE_FRACTION(got, expected, 1e-5);
  } else {
    BOOST_CHECK(got == expected || (std::isnan(got) && std::isnan(expected)));
  }
}

struct MeasuringDevices {
  World world;
  std::unique_ptr<Device> cpu = make_cpu_device(world, 1);
  std::unique_ptr<Device> gpu = make_cuda_device(world, {});

  // Returns the GPU's statistics, having checked them against the CPU's.
  std::vector<ParameterStatistics> compare(const MeasuredModel& model,
                                           const std::function<void(Device&)>& end_step) const {
    for (Device* device : {cpu.get(), gpu.get()}) {
      model.start_step(*device);
      end_step(*device);
    }
    const std::vector<ParameterStatistics> expected = cpu->measure_parameters(model.requests);
    std::vector<ParameterStatistics> got = gpu->measure_parameters(model.requests);
    const std::vector<double> cpu_squares = cpu->gradient_squares();
    const std::vector<double> gpu_squares = gpu->gradient_squares();
    BOOST_REQUIRE_EQUAL(got.size(), model.requests.size());
    for (size_t i = 0; i < got.size(); ++i) {
      BOOST_TEST_INFO_SCOPE("tensor " << i << " of " << model.spec.parameters[i].size());
      check_same_sum(got[i].squares_before, expected[i].squares_before);
      check_same_sum(got[i].squared_change, expected[i].squared_change);
      check_same_sum(got[i].gradient_squares, expected[i].gradient_squares);
      BOOST_CHECK_EQUAL(cpu_squares[i], expected[i].gradient_squares);
      BOOST_CHECK_EQUAL(gpu_squares[i], got[i].gradient_squares);
      if (!std::isnan(expected[i].squared_change)) {
        BOOST_CHECK_EQUAL(got[i].order.least, expected[i].order.least);
        BOOST_CHECK_EQUAL(got[i].order.median, expected[i].order.median);
        BOOST_CHECK_EQUAL(got[i].order.greatest, expected[i].order.greatest);
        BOOST_CHECK(got[i].order.above == expected[i].order.above);
        BOOST_CHECK(got[i].values == expected[i].values);
      }
    }
    return got;
  }
};

// Sizes around a pack, a block and a slice, and then random ones. Tensors take turns to have many
// ties, values that differ in their last bits, and values of one sign or of both.
MeasuredModel seeded_model(uint64_t seed) {
  RandomSequence random(seed);
  std::vector<int64_t> sizes = {1, 2, 3, 64, 65, 1024, 1027, 32768, 32769};
  for (int i = 0; i < 4; ++i) {
    sizes.push_back(1 + static_cast<int64_t>(random.below(i == 0 ? 100'000 : 3000)));
  }
  std::vector<std::vector<float>> tensors;
  for (const int64_t size : sizes) {
    const uint64_t kind = (tensors.size() + seed) % 4;
    std::ranges::generate(tensors.emplace_back(size), [&]() -> float {
      if (kind == 0) {
        return static_cast<float>(random.below(3)) * (random.below(2) == 0 ? 0.5F : -0.5F);
      }
      if (kind == 1) {
        return 1 + static_cast<float>(random.below(600)) * FLT_EPSILON;
      }
      return static_cast<float>(random.uniform(-3, kind == 2 ? -1 : 3));
    });
  }
  MeasuredModel model(tensors);
  for (size_t i = 0; i < sizes.size(); ++i) {
    const std::vector<double> thresholds[] = {{}, {0}, {-2, 0, 0.5}};
    model.requests[i] = {thresholds[i % 3], i % 2 == 0};
  }
  return model;
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(cuda_statistics, MeasuringDevices)

BOOST_AUTO_TEST_CASE(an_update_is_measured_as_on_the_cpu) {
  for (const ParameterStatistics& statistics : compare(seeded_model(1), sgd_update)) {
    BOOST_CHECK_CLOSE_FRACTION(statistics.squared_change, statistics.gradient_squares / 16, 1e-4);
  }
}

BOOST_AUTO_TEST_CASE(what_a_step_writes_to_a_parameter_counts_as_a_change) {
  const MeasuredModel model(std::vector(1, std::vector<float>{-3, 4}));
  const std::vector<ParameterStatistics> got = compare(model, [](Device& device) {
    Graph graph;
    graph.outputs = {graph.apply(Elementwise{Copy{}}, {graph.add_input({2}, DType::f32)}, "")};
    const std::unique_ptr<Program> program = device.compile(graph);
    Grain zeros;
    zeros.inputs.push_back(Tensor::zeros(DType::f32, {2}));
    const Value parameter = {{{2}}, Region::parameters, 0};
    device.assign({program.get(), &zeros}, {&parameter, 1});
    device.update({{{PlainSgd{0}}}});
  });
  BOOST_CHECK_EQUAL(got[0].squares_before, 25);
  BOOST_CHECK_EQUAL(got[0].squared_change, 25);
}

BOOST_AUTO_TEST_CASE(a_skipped_update_changes_nothing_and_keeps_its_ties) {
  for (uint64_t seed = 0; seed < 4; ++seed) {
    for (const ParameterStatistics& statistics : compare(seeded_model(seed), [](Device&) {})) {
      BOOST_CHECK_EQUAL(statistics.squared_change, 0);
    }
  }
}

BOOST_AUTO_TEST_CASE(zeros_infinities_and_nan_that_replace_the_weights_are_measured) {
  const std::vector<std::vector<float>> tensors = {
      {-0.0F, 0, -0.0F, -1, 1}, {INFINITY, 3, -INFINITY, 2},         {INFINITY, 1, INFINITY},
      {FLT_MAX, FLT_MAX},       {0.1F, -FLT_TRUE_MIN, FLT_TRUE_MIN}, {1, NAN, -NAN, 2}};
  MeasuredModel model(tensors);
  const ModelState replaced = model.state;
  std::ranges::fill(model.state.parameters, 0.0F);
  std::ranges::fill(model.requests, StatisticsRequest{{0, 0.1}});
  const std::vector<ParameterStatistics> got = compare(model, [&](Device& device) {
    sgd_update(device);
    device.replace(replaced);
  });
  const double medians[] = {0, 2.5, INFINITY, FLT_MAX, FLT_TRUE_MIN};
  for (size_t i = 0; i < std::size(medians); ++i) {
    BOOST_CHECK_EQUAL(got[i].order.median, medians[i]);
  }
  BOOST_CHECK_EQUAL(got[0].squared_change, 2);
  BOOST_CHECK_EQUAL(got[4].order.above[1], 1);  // 0.1F lies above 0.1
  BOOST_CHECK(std::isnan(got[5].squared_change));
}

BOOST_AUTO_TEST_CASE(a_tensor_with_more_slices_than_a_block_has_threads_is_read_whole) {
  ModelSpec spec;
  const int64_t size = spec.add_parameter("large", {256 * 32768 + 1}).size();
  ModelState state = {std::vector<float>(spec.parameter_floats)};
  state.parameters[0] = 3;
  state.parameters[size - 1] = -4;
  gpu->load(spec, state);
  gpu->mark_parameters();
  const StatisticsRequest request;
  const ParameterStatistics got = gpu->measure_parameters({&request, 1}).at(0);
  BOOST_CHECK_EQUAL(got.squares_before, 25);
  BOOST_CHECK_EQUAL(got.order.least, -4);
  BOOST_CHECK_EQUAL(got.order.median, 0);
}

BOOST_AUTO_TEST_CASE(measuring_waits_once_and_its_launches_do_not_grow_with_the_tensors) {
  for (const size_t tensors : {1, 30}) {
    MeasuredModel model(std::vector(tensors, std::vector<float>(5)));
    std::ranges::fill(model.requests, StatisticsRequest{{0.5}});
    model.start_step(*gpu);
    sgd_update(*gpu);
    cuda_double::counters() = {};
    gpu->measure_parameters(model.requests);
    BOOST_CHECK_EQUAL(cuda_double::counters().host_waits, 1);
    BOOST_CHECK_EQUAL(cuda_double::counters().allocations, 0);
    // The update, two for the sums, eight for the median and one for the threshold.
    BOOST_CHECK_EQUAL(cuda_double::counters().kernels, 12);
  }
}

BOOST_AUTO_TEST_SUITE_END()
