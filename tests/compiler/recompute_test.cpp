#include <boost/test/unit_test.hpp>

#include "backend/cpu/program.hpp"
#include "lockstep/models/registry.hpp"
#include "lockstep/runtime/training_plan.hpp"
#include "support/random_graphs.hpp"

using namespace lockstep;

namespace {

TrainingPlan synthetic_plan(Recipe recipe) {
  recipe.data.path = "synthetic";
  recipe.batch = recipe.grain = 2;
  resolve(recipe);
  resolve_model(recipe.model);
  return open_plan(recipe);
}

struct Costs {
  int64_t arena_bytes = 0;
  double flops = 0;
  int64_t additions_to_sums = 0;
};

Costs costs_of(const Graph& graph, bool recomputes) {
  const Schedule schedule = lower(graph, cpu::passes_for({recomputes}));
  Costs costs = {schedule.arena_bytes};
  for (const Instruction& step : schedule.instructions) {
    costs.additions_to_sums += is_one_of<AddGradient, AddTotal, AddMoments>(step.op) ? 1 : 0;
    if (is_one_of<MatMul>(step.op)) {
      const Shape& a = step.inputs[0].shape;
      const int64_t terms = a[a.size() - (std::get<MatMul>(step.op).transpose_a ? 2 : 1)];
      costs.flops += 2.0 * static_cast<double>(step.outputs[0].size() * terms);
    }
  }
  return costs;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(recomputation)

BOOST_AUTO_TEST_CASE(twelve_layers_keep_a_quarter_and_repeat_no_product_more_than_once) {
  Recipe recipe = {.model = {.name = "gpt", .dropout = 0.1}};
  recipe.model.text = {.layers = 12, .heads = 2, .width = 64, .context = 128, .vocabulary = 64};
  const TrainingPlan plan = synthetic_plan(recipe);
  const Graph graph = plan.model.graph(plan.largest_grain(), Mode::train);
  const Costs kept = costs_of(graph, false);
  const Costs again = costs_of(graph, true);
  BOOST_CHECK_LE(4 * again.arena_bytes, kept.arena_bytes);
  // The weights' gradients are no MatMul here, so the forward pass is half of these.
  BOOST_CHECK_LT(again.flops, 1.5 * kept.flops);
  BOOST_CHECK_EQUAL(again.additions_to_sums, kept.additions_to_sums);
}

BOOST_AUTO_TEST_CASE(a_resnet_adds_its_statistics_once_and_inference_stays_as_it_is) {
  Recipe recipe = {.model = {.name = "resnet20"}};
  recipe.data.synthetic_shape = {3, 32, 32};
  const TrainingPlan plan = synthetic_plan(recipe);
  const Graph training = plan.model.graph(plan.largest_grain(), Mode::train);
  BOOST_CHECK_LT(costs_of(training, true).arena_bytes, costs_of(training, false).arena_bytes);
  BOOST_CHECK_EQUAL(costs_of(training, true).additions_to_sums,
                    costs_of(training, false).additions_to_sums);
  const Graph inference = plan.model.graph(plan.largest_grain(), Mode::evaluate);
  BOOST_CHECK_EQUAL(lower(inference, cpu::passes_for({true})).instructions.size(),
                    lower(inference, cpu::passes_for({})).instructions.size());
}

BOOST_AUTO_TEST_CASE(random_chains_of_views_keep_their_gradients_bits) {
  World world;
  const std::unique_ptr<Device> device = make_cpu_device(world, 1);
  int changed_schedules = 0;
  for (int seed = 0; seed < 90; seed += 3) {
    const OpCase op_case = test::random_view_chain(seed);
    std::vector<float> gradients[2];
    size_t instructions[2] = {};
    for (const int recomputes : {0, 1}) {
      device->load(op_case.spec, op_case.state, {recomputes == 1});
      const std::unique_ptr<Program> program = device->compile(op_case.graph);
      const GrainJob job = {program.get(), &op_case.grain};
      device->begin(op_case.constants);
      device->run({&job, 1});
      device->finish();
      device->store_gradient(gradients[recomputes]);
      instructions[recomputes] = program->schedule().instructions.size();
    }
    BOOST_CHECK_MESSAGE(gradients[0] == gradients[1], op_case.name);
    changed_schedules += instructions[0] == instructions[1] ? 0 : 1;
  }
  BOOST_CHECK_GT(changed_schedules, 0);
}

BOOST_AUTO_TEST_SUITE_END()
