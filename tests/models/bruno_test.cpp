#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <cmath>
#include <map>
#include <numeric>

#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/backend/reference/reference.hpp"
#include "lockstep/formats/safetensors.hpp"
#include "lockstep/models/registry.hpp"
#include "lockstep/nn/model.hpp"
#include "models/student_process.hpp"

using namespace lockstep;

namespace {

// The fixture holds each parameter's values and then its gradient; see
// scripts/reference/torch_bruno.py.
void check_bruno_against_pytorch(const std::string& name, ModelRecipe recipe) {
  std::map<std::string, Tensor> expected;
  for (NamedTensor& named : read_safetensors("tests/fixtures/bruno.safetensors")) {
    if (named.name.starts_with(name + "/")) {
      expected[named.name.substr(name.size() + 1)] = std::move(named.tensor);
    }
  }
  const Grain grain = {.inputs = {expected.at("input")}};
  const Shape& input = grain.inputs[0].shape;
  recipe.name = "bruno";
  recipe.flow.sequence_length = input[1];
  resolve_model(recipe);
  const Model model = make_model({.model = recipe}, {{input.begin() + 2, input.end()}});
  BOOST_REQUIRE_EQUAL(model.spec().parameters.size() + 2, expected.size());
  ModelState state = model.initial_state();
  for (const TensorSpec& tensor : model.spec().parameters) {
    BOOST_REQUIRE(expected.at(tensor.name).shape == batched(2, tensor.shape));
    std::copy_n(expected[tensor.name].as<float>().begin(), tensor.size(),
                &state.parameters[tensor.offset]);
  }

  World world;
  const std::unique_ptr<Device> device = make_cpu_device(world, 1);
  device->load(model.spec(), state);
  const std::unique_ptr<Program> program = device->compile(model.graph(grain.shape(), Mode::train));
  const GrainJob job = {program.get(), &grain};
  device->begin({.loss_seed = 1 / static_cast<float>(input[0] * input[1])});
  device->run({&job, 1});
  const std::vector<double> totals = device->finish().totals;
  BOOST_CHECK_CLOSE_FRACTION(totals[loss_total] / totals[targets_total],
                             expected["loss"].as<float>()[0], 1e-5);
  std::vector<float> gradient;
  device->store_gradient(gradient);
  for (const TensorSpec& tensor : model.spec().parameters) {
    double error = 0;
    double size = 0;
    for (int64_t i = 0; i < tensor.size(); ++i) {
      const double wanted = expected[tensor.name].as<float>()[tensor.size() + i];
      error = std::hypot(error, gradient[tensor.offset + i] - wanted);
      size = std::hypot(size, wanted);
    }
    BOOST_CHECK_MESSAGE(error <= 1e-4 * size, tensor.name << " is off by " << error / size);
  }
}

}  // namespace

BOOST_AUTO_TEST_SUITE(bruno)

BOOST_AUTO_TEST_CASE(the_process_gives_the_reference_density) {
  Graph graph;
  Builder builder(graph);
  const auto scalar = [&] { return graph.add_input({1}, DType::f32); };
  const StudentProcess process = {scalar(), scalar(), scalar()};
  const ValueId z = graph.add_input({3, 1, 1}, DType::f32);
  const ValueId density = predictive_log_density(builder, process, z);
  ReferenceValues values = {{1.3}, {0.4}, {5}, {0.5, -1, 2}};
  values.resize(graph.values.size());
  run_reference(graph, {}, {}, values);
  BOOST_CHECK_SMALL(std::accumulate(values[density].begin(), values[density].end(), 6.2215620858),
                    1e-9);
}

BOOST_AUTO_TEST_CASE(the_students_peak_is_that_of_lgamma) {
  for (const double m : {2.001, 3.0, 23.9, 24.1, 1000.0}) {
    const double plain =
        std::lgamma((m + 1) / 2) - std::lgamma(m / 2) - std::log((m - 2) * M_PI) / 2;
    BOOST_CHECK_SMALL(LogStudentPeak{}(m)-plain, 1e-11);
  }
}

BOOST_AUTO_TEST_CASE(the_dense_model_matches_pytorch) {
  check_bruno_against_pytorch("dense", {.hidden = {6, 6}, .flow = {.dense_couplings = 3}});
}

BOOST_AUTO_TEST_CASE(the_convolutional_model_matches_pytorch) {
  check_bruno_against_pytorch(
      "conv",
      {.hidden = {4, 4}, .flow = {.dense_couplings = 2, .conv_filters = 2, .conv_blocks = 1}});
}

BOOST_AUTO_TEST_SUITE_END()
