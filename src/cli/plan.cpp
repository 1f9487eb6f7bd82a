#include <algorithm>
#include <set>

#include "cli/command_line.hpp"
#include "cli/memory.hpp"
#include "cli/plan_scaling.hpp"
#include "cli/train_options.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/checkpoint/first_tokenizer.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/report/json.hpp"

namespace lockstep {
namespace {

// Where the rate turns, and else at even distances.
std::vector<int64_t> telling_steps(const Recipe& recipe, const Batches& batches,
                                   const LearningRate& lr) {
  constexpr int64_t max_rows = 10;
  const int64_t last = std::max<int64_t>(batches.total_steps() - 1, 0);
  std::set<int64_t> steps = {0, lr.warmup_steps() / 2, lr.warmup_steps(), last};
  steps.insert(lr.change_steps().begin(), lr.change_steps().end());
  if (recipe.lr.schedule != LrSchedule::piecewise) {
    const bool has_stairs = recipe.lr.schedule == LrSchedule::exponential;
    const int64_t unit = has_stairs ? lr.decay_steps() : 1;
    const int64_t distance = round_up(last / max_rows + 1, unit);
    for (int64_t step = distance; step < last; step += distance) {
      steps.insert(step);
    }
  }
  return {steps.begin(), steps.upper_bound(last)};
}

struct Plan {
  const Recipe& recipe;
  const TrainingPlan* job;  // null where --samples stands in for the data and the model
  Batches batches;
  LearningRate lr;
  Layout layout;
  Split split;
  std::vector<int64_t> steps;
  RankMemory memory;
  std::optional<ScalingPlan> scaling;

  int64_t rank_bytes() const {
    return memory.total(layout.threads, ceil_div(split.micro_batch, batches.grain()));
  }
};

void print_as_json(const Plan& plan) {
  Json::Members rates;
  for (const int64_t step : plan.steps) {
    rates.emplace_back(std::to_string(step), plan.lr.at(step));
  }
  Json::Members members = {{"samples", plan.batches.samples()},
                           {"batch", plan.batches.batch()},
                           {"grain", plan.batches.grain()},
                           {"grains", plan.split.grains},
                           {"ranks", plan.layout.ranks},
                           {"micro_batch", plan.split.micro_batch},
                           {"accumulate", plan.split.accumulate},
                           {"idle_workers", plan.split.idle_workers},
                           {"steps_per_epoch", plan.batches.steps_per_epoch()},
                           {"total_steps", plan.batches.total_steps()},
                           {"base_lr", plan.lr.base()},
                           {"warmup_steps", plan.lr.warmup_steps()},
                           {"decay_steps", plan.lr.decay_steps()},
                           {"lr_at", Json::object(rates)}};
  if (plan.job != nullptr) {
    members.emplace_back("parameters", plan.job->model.spec().parameter_count());
    members.emplace_back("memory_bytes", plan.rank_bytes());
  }
  if (plan.scaling) {
    members.emplace_back("estimate", plan.scaling->as_json());
  }
  print_json(members);
}

void print_costs(const Plan& plan) {
  const Model& model = plan.job->model;
  const RankMemory& memory = plan.memory;
  print_field(stdout, "memory",
              fmt::format("about {} a CPU rank: {} of state, {} for saving, {} for monitoring, "
                          "{} for each busy worker",
                          bytes_text(plan.rank_bytes()), bytes_text(memory.state + memory.packed),
                          bytes_text(memory.snapshot), bytes_text(memory.monitor),
                          bytes_text(memory.worker)));
  const int64_t pass_bytes = model.spec().parameter_floats * pass_bytes_per_float;
  const double flops = count_flops(model.graph(plan.job->largest_grain(), Mode::train));
  print_field(
      stdout, "grain cost",
      fmt::format("at most {} busy; each grain moves {} to add its gradient, beside {:.3g} "
                  "GFLOP of work",
                  counted(plan.split.grains, "worker"), bytes_text(pass_bytes), flops / 1e9));
}

void print_as_text(const Plan& plan) {
  if (plan.job != nullptr) {
    print_field(stdout, "data", plan.job->data->info().summary);
    print_field(stdout, "model", model_text(plan.recipe, plan.job->model));
  }
  print_derived(stdout, plan.recipe, plan.batches, plan.lr, plan.layout, plan.split,
                counts_tokens(plan.recipe) ? "token" : "sample");
  if (plan.job != nullptr) {
    print_costs(plan);
  }
  fmt::print("\n{:>14} {:>10}  {}\n", "after updates", "epochs", "rate");
  for (const int64_t step : plan.steps) {
    fmt::print("{:>14} {:>10.2f}  {:.6g}\n", count_text(step),
               double(step) / double(plan.batches.steps_per_epoch()), plan.lr.at(step));
  }
  if (plan.scaling) {
    plan.scaling->print();
  }
}

void check_estimate_options(const CommandLine& line, const SettingGroup& group, bool has_model) {
  for (const Setting& setting : group.settings) {
    if (line.has(setting.name) && !line.has("throughput")) {
      refuse(
          "--{} is for the estimate of the speed; give --throughput too, which `lockstep bench` "
          "measures on one rank",
          setting.name);
    }
  }
  if (line.has("throughput") && !has_model) {
    refuse(
        "the estimate of the speed needs the model, which --samples leaves out; give --data "
        "PATH, or --data synthetic");
  }
}

}  // namespace

ExitCode run_plan(const Invocation& invocation) {
  TrainOptions options;
  Layout& layout = options.hardware.layout;
  int64_t samples = 0;
  std::vector<int64_t> steps;
  std::vector<SettingGroup> groups = train_settings(options);
  Cluster cluster;
  const SettingGroup estimate_options = cluster_settings(cluster);
  groups.insert(groups.begin(), estimate_options);
  groups.insert(
      groups.begin(),
      {"Plan",
       {integer_setting("ranks", layout.ranks, {1, 1 << 24},
                        "MPI ranks of the job, each with --threads workers, or one"),
        integer_setting("samples", samples, {1, 1e15},
                        "stands in for the data and the model; it counts what --batch does: for "
                        "transformer padded tokens, for gpt windows, for bruno sequences"),
        integer_list_setting("lr-at", steps, {0, 1e15},
                             "give the rate after these many updates")}});
  const CommandLine line(invocation, groups);
  check_estimate_options(line, estimate_options, samples == 0);

  Recipe& recipe = options.recipe;
  layout.threads = std::max<int64_t>(layout.threads, 1);
  const int64_t stated = settle_recipe(recipe, layout);
  const int64_t in_flight = stated > 0 ? stated : cpu_grains_per_worker * layout.threads;
  if (samples == 0 && recipe.data.path.empty()) {
    refuse("plan needs the size of the data; give --data PATH or --samples N");
  }
  std::optional<TrainingPlan> job;
  if (samples == 0) {
    World alone;
    job = open_plan(recipe, first_tokenizer(alone, recipe.model));
  }
  const Batches batches = job ? job->batches : Batches(recipe, samples);
  const LearningRate lr(recipe.lr, batches);
  Plan plan = {recipe,
               job ? &*job : nullptr,
               batches,
               lr,
               layout,
               split_of(batches, layout, in_flight),
               steps.empty() ? telling_steps(recipe, batches, lr) : steps};
  if (job) {
    plan.memory = rank_memory(*job, options.operation.monitor.every > 0);
  }
  if (line.has("throughput")) {
    plan.scaling.emplace(*job, cluster, options.hardware);
  }
  if (options.json) {
    print_as_json(plan);
  } else {
    print_as_text(plan);
  }
  return ExitCode::finished;
}

}  // namespace lockstep
