// cudnn-problems [RECIPE.ini [OPTIONS]]
// Compiles the recipe's graphs for the test double, on synthetic data. Prints a line of JSON for
// each problem that the back end puts to cuDNN, with the double's plan, and for each fallback.
// Without a recipe it does so for the op cases of fused attention.

#include <cstdlib>
#include <iostream>

#include "backend/checks/attention_cases.hpp"
#include "cli/command_line.hpp"
#include "cli/train_options.hpp"
#include "cuda_double/cudnn_plans.hpp"
#include "cuda_double/double.hpp"
#include "cudnn_plans/problem_json.hpp"
#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/runtime/training_plan.hpp"
#include "lockstep/session/session.hpp"

namespace lockstep {
namespace {

void print_problem(const cuda::CudnnProblem& any,
                   const std::shared_ptr<const cuda::CudnnPlan>& plan) {
  const auto entry = [&](const auto& problem) {
    return nlohmann::json{
        {"text", problem.text()}, {"problem", problem}, {"double", cuda::plan_json(plan)}};
  };
  std::cout << std::visit(entry, any) << '\n';
}

// The largest grain, and the last of an epoch.
void compile_grains(World& world, const TrainingPlan& plan) {
  const ModelSpec& spec = plan.model.spec();
  ModelState state;
  state.parameters.resize(spec.parameter_floats);
  state.buffers.resize(spec.buffer_floats);
  const std::unique_ptr<Device> gpu =
      make_cuda_device(world, {.tf32 = plan.recipe.precision == Precision::tf32});
  gpu->load(spec, state);
  const int64_t step = plan.batches.steps_per_epoch() - 1;
  const Grain last = plan.data->read(plan.batches.span(step, plan.batches.grains_in(step) - 1));
  for (const GrainShape& shape : {plan.largest_grain(), last.shape()}) {
    for (const Mode mode : {Mode::train, Mode::evaluate}) {
      gpu->compile(plan.model.graph(shape, mode));
    }
  }
  for (const KernelPlan& chosen : gpu->plans()) {
    if (!chosen.fallback.empty()) {
      std::cout << nlohmann::json{{"text", chosen.problem}, {"fallback", chosen.fallback}} << '\n';
    }
  }
}

// Those that `lockstep selftest` runs, and one that cuDNN declines.
void compile_attention_cases(World& world) {
  Cases cases;
  add_fused_attention_cases(cases);
  OpCaseBuilder builder("dropout after a prefix");
  const std::vector<ValueId> operands = {builder.input({1, 4, 8}), builder.input({1, 6, 8}),
                                         builder.input({1, 6, 8})};
  cases.push_back(
      builder.finish(builder.checked(Attention{.causal = true, .dropout = 0.5F}, operands)));
  const std::unique_ptr<Device> gpu = make_cuda_device(world, {});
  for (size_t i = 0; i < cases.size(); ++i) {
    cases[i].graph.autocast_dtype = i % 2 == 0 ? DType::bf16 : DType::f16;
    gpu->load(cases[i].spec, cases[i].state);
    gpu->compile(cases[i].graph);
  }
}

void compile_recipe(const Invocation& invocation) {
  TrainOptions options;
  const CommandLine line(invocation, train_settings(options));
  Recipe& recipe = options.recipe;
  recipe.data.path = "synthetic";
  recipe.data.synthetic_samples = round_up(1000, recipe.batch) + recipe.grain / 2 + 1;
  recipe.drop_last = false;  // validation has a short last grain in any case
  complete_recipe(recipe, options.session.hardware.layout);
  compile_grains(invocation.world, open_plan(recipe));
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  using namespace lockstep;
  setenv("CUDA_DOUBLE_MIB", "81920", 1);
  cuda_double::only_counts() = true;
  cuda_double::plan_observer() = print_problem;
  try {
    World alone;
    if (argc == 1) {
      compile_attention_cases(alone);
    } else {
      const Command command = {"cudnn-problems", {"[RECIPE.ini]"}, "", "", Ranks::first, nullptr};
      compile_recipe({command, {argv + 1, argv + argc}, alone, Stopwatch()});
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
