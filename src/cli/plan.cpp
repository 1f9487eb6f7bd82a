#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <set>

#include "cli/command_line.hpp"
#include "cli/summary.hpp"
#include "cli/train_options.hpp"
#include "lockstep/checkpoint/state.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/report/json.hpp"
#include "lockstep/session/scaling.hpp"

namespace lockstep {
namespace {

constexpr int64_t max_table_ranks = 1024;
constexpr double gpu_memory_speed = 3000;  // GB/s
constexpr double core_memory_speed = 40;

Json estimate_json(const StepEstimate& step) {
  return {{"ranks", step.ranks},
          {"batch", step.batch},
          {"grain", step.grain},
          {"idle_workers", step.idle_workers},
          {"step_seconds", step.seconds},
          {"exposed_communication_seconds", step.exposed_seconds},
          {"gradient_pass_share", step.pass_share},
          {"samples_per_s", step.samples_per_second()},
          {"efficiency", step.efficiency}};
}

SettingGroup cluster_settings(Cluster& cluster) {
  constexpr Bounds speed = {1e-6, 1e12};
  return {
      "Estimate of the speed",
      {number_setting("throughput", cluster.throughput, speed,
                      "samples a second of one rank alone, as `bench` gives for this recipe"),
       number_setting("link-speed", cluster.link_speed, speed,
                      "Gbit/s out of a node, over all its links"),
       number_setting("node-link-speed", cluster.node_link_speed, speed,
                      "Gbit/s out of a rank to the others of its node"),
       number_setting("latency", cluster.latency, {0, 1e9}, "microseconds of a message"),
       integer_setting("ranks-per-node", cluster.ranks_per_node, {1, 1 << 24},
                       "GPUs of a node, or its CPU ranks"),
       number_setting("memory-speed", cluster.memory_speed, speed,
                      fmt::format("GB/s of a rank (default: {}, or with --device cpu {} a thread)",
                                  gpu_memory_speed, core_memory_speed))}};
}

// The estimate of the speed on many ranks. A rank is a GPU, unless the options ask for the CPU.
class ScalingPlan {
 public:
  ScalingPlan(const TrainingPlan& plan, Cluster cluster, const HardwareOptions& hardware)
      : on_cpu_(hardware.device == DeviceChoice::cpu),
        unit_(plan.data->info().unit),
        cluster_(cluster) {
    cluster_.workers = on_cpu_ ? hardware.layout.threads : 1;
    if (cluster_.memory_speed == 0) {
      cluster_.memory_speed =
          on_cpu_ ? core_memory_speed * double(cluster_.workers) : gpu_memory_speed;
    }
    const ScalingModel model(workload_of(plan), cluster_);
    planned_ = model.step(hardware.layout.ranks);
    at_best_grain_ = model.step_at_best_grain(planned_.ranks);

    std::set<int64_t> counts = {planned_.ranks};
    for (int64_t ranks = 1; ranks <= max_table_ranks; ranks *= 2) {
      counts.insert(ranks);
    }
    const int64_t grain = planned_.grain;
    const int64_t share = ceil_div(ceil_div(planned_.batch, grain), planned_.ranks) * grain;
    for (const int64_t ranks : counts) {
      rows_.emplace_back(model.step(ranks), model.step(ranks, ranks * share, grain));
    }
  }

  Json as_json() const {
    Json json = estimate_json(planned_);
    json["at_advised_grain"] = estimate_json(at_best_grain_);
    for (const auto& [fixed, grown] : rows_) {
      json["same_batch"].push_back(estimate_json(fixed));
      json["growing_batch"].push_back(estimate_json(grown));
    }
    return json;
  }

  void print() const {
    fmt::print("\nAn estimate, not a measurement:\n");
    print_field(stdout, "assuming",
                fmt::format("{:g} {}s/s and {:g} GB/s of memory a {}, {} a node at {:g} Gbit/s, "
                            "{:g} Gbit/s between nodes, {:g} us a message",
                            cluster_.throughput, unit_, cluster_.memory_speed,
                            on_cpu_ ? "rank" : "GPU", cluster_.ranks_per_node,
                            cluster_.node_link_speed, cluster_.link_speed, cluster_.latency));
    print_field(
        stdout, "step",
        fmt::format("about {:.1f} ms on {}, an efficiency of {:.0f}%", 1e3 * planned_.seconds,
                    counted(planned_.ranks, "rank"), 100 * planned_.efficiency));
    print_field(stdout, "advice", advice());
    fmt::print("\n{:>8}  {:<47}  {}\n", "", "with this batch", "if the batch grows");
    fmt::print("{:>8}  {:>10} {:>11} {:>12} {:>11}  {:>10} {:>11}\n", "ranks", "step, ms",
               "exposed, ms", unit_ + "s/s", "efficiency", "batch", "efficiency");
    for (const auto& [fixed, grown] : rows_) {
      fmt::print("{:>8}  {:>10.1f} {:>11.1f} {:>12} {:>10.0f}%  {:>10} {:>10.0f}%\n",
                 count_text(fixed.ranks), 1e3 * fixed.seconds, 1e3 * fixed.exposed_seconds,
                 count_text(std::llround(fixed.samples_per_second())), 100 * fixed.efficiency,
                 count_text(grown.batch), 100 * grown.efficiency);
    }
  }

 private:
  std::string advice() const {
    const std::string costs = fmt::format(
        "grain {} leaves {} idle and spends {:.1f}% of a step on adding gradients", planned_.grain,
        counted(planned_.idle_workers, on_cpu_ ? "worker" : "GPU"), 100 * planned_.pass_share);
    const std::string more_samples =
        planned_.batch < planned_.ranks ? "; only a larger --batch gives work to all" : "";
    if (at_best_grain_.grain == planned_.grain) {
      return costs + ", and no other is 3% faster" + more_samples;
    }
    return fmt::format(
        "{}. --grain {} would be about {:.2f} times as fast{}. The grain is part of the recipe, so "
        "another changes the result",
        costs, at_best_grain_.grain, planned_.seconds / at_best_grain_.seconds, more_samples);
  }

  bool on_cpu_;
  std::string unit_;  // of the batch
  Cluster cluster_;
  StepEstimate planned_;
  StepEstimate at_best_grain_;
  // For each number of ranks: with the recipe's batch, and with the planned job's grains per rank.
  std::vector<std::pair<StepEstimate, StepEstimate>> rows_;
};

// The steps at which the learning rate changes course, and some evenly spaced ones.
std::vector<int64_t> steps_to_show(const Recipe& recipe, const Batches& batches,
                                   const LearningRate& lr) {
  constexpr int64_t max_rows = 10;
  const int64_t last = std::max<int64_t>(batches.total_steps() - 1, 0);
  std::set<int64_t> steps = {0, lr.warmup_steps() / 2, lr.warmup_steps(), lr.descent_start(), last};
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

struct PlanReport {
  const Recipe& recipe;
  const TrainingPlan* plan;  // null where --samples stands in for the data and the model
  Batches batches;
  LearningRate lr;
  Layout layout;
  Split split;
  std::vector<int64_t> steps;
  MemoryPlan memory;
  std::optional<ScalingPlan> scaling;
};

Json plan_json(const PlanReport& report) {
  Json lr_at = Json::object();
  for (const int64_t step : report.steps) {
    lr_at[std::to_string(step)] = report.lr.at(step);
  }
  Json json = {{"samples", report.batches.samples()},
               {"batch", report.batches.batch()},
               {"grain", report.batches.grain()},
               {"grains", report.split.grains},
               {"ranks", report.layout.ranks},
               {"micro_batch", report.split.micro_batch},
               {"accumulate", report.split.accumulate},
               {"idle_workers", report.split.idle_workers},
               {"grains_at_once", report.split.grains_at_once},
               {"steps_per_epoch", report.batches.steps_per_epoch()},
               {"total_steps", report.batches.total_steps()},
               {"base_lr", report.lr.base()},
               {"warmup_steps", report.lr.warmup_steps()},
               {"decay_steps", report.lr.decay_steps()},
               {"lr_at", lr_at}};
  if (report.plan != nullptr) {
    json["parameters"] = report.plan->model.spec().parameter_count();
    const MemoryPlan& way = report.memory;
    json["memory_bytes"] = way.needed_bytes();
    json["state_bytes"] = way.memory.state + way.memory.copies;
    json["activation_bytes"] = way.memory.activations;
    json["snapshot_bytes"] = way.memory.snapshot;
    json["sharding"] = std::array{"none", "state", "full"}[static_cast<int>(way.sharding)];
    json["recomputes"] = way.recomputes;
    json["saves_in_background"] = way.has_snapshot;
    json["fits"] = way.obstacle.empty();
  }
  if (report.scaling) {
    json["estimate"] = report.scaling->as_json();
  }
  return json;
}

void print_costs(const PlanReport& report) {
  const Model& model = report.plan->model;
  print_memory(stdout, report.memory);
  if (!report.memory.obstacle.empty()) {
    print_warning(report.memory.obstacle);
  }
  const int64_t pass_bytes = model.spec().parameter_floats * pass_bytes_per_float;
  const double flops = count_flops(model.graph(report.plan->largest_grain(), Mode::train));
  print_field(
      stdout, "grain cost",
      fmt::format("at most {} busy; each grain moves {} to add its gradient, beside {:.3g} "
                  "GFLOP of work",
                  counted(report.split.grains, "rank"), bytes_text(pass_bytes), flops / 1e9));
}

void print_as_text(const PlanReport& report) {
  if (report.plan != nullptr) {
    print_field(stdout, "data", report.plan->data->info().summary);
    print_field(stdout, "model", model_text(report.recipe, report.plan->model));
  }
  print_derived(stdout, report.recipe, report.batches, report.lr, report.layout, report.split,
                counts_tokens(report.recipe) ? "token" : "sample");
  if (report.plan != nullptr) {
    print_costs(report);
  }
  fmt::print("\n{:>14} {:>10}  {}\n", "after updates", "epochs", "rate");
  for (const int64_t step : report.steps) {
    fmt::print("{:>14} {:>10.2f}  {:.6g}\n", count_text(step),
               double(step) / double(report.batches.steps_per_epoch()), report.lr.at(step));
  }
  if (report.scaling) {
    report.scaling->print();
  }
}

// For a rank that has a node like this one to itself, or a GPU of 80 GB, unless --memory is stated.
// Only then is a model refused, since the job may have larger nodes than this one.
MemoryPlan planned_memory(const TrainingPlan& plan, HardwareOptions options,
                          int64_t grains_in_flight) {
  const bool is_stated = options.memory_bytes > 0;
  const bool is_gpu = options.device == DeviceChoice::cuda;
  options.memory_bytes = is_gpu && !is_stated ? 80'000'000'000 : options.memory_bytes;
  RankResources resources = resources_of(options, is_gpu ? INT64_MAX : 0, 1);
  resources.host_bytes = is_gpu ? INT64_MAX : resources.host_bytes;
  resources.threads = options.layout.threads;
  resources.grains_in_flight = grains_in_flight;
  World alone;
  MemoryPlan way = plan_memory(alone, plan, options, resources);
  if (is_stated && !way.obstacle.empty()) {
    refuse("{}", way.obstacle);
  }
  return way;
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
  Layout& layout = options.session.hardware.layout;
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
  World alone;
  // A job can be planned before its first weights are fetched.
  std::error_code unreadable;
  const bool has_weights = std::filesystem::exists(recipe.model.init_from, unreadable);
  const Inheritance inherited =
      samples == 0 && has_weights ? inherit_from_weights(alone, recipe) : Inheritance();
  const int64_t stated = complete_recipe(recipe, layout);
  if (samples == 0 && recipe.data.path.empty()) {
    refuse("plan needs the size of the data; give --data PATH or --samples N");
  }
  std::optional<TrainingPlan> plan;
  if (samples == 0) {
    plan = open_plan(recipe, inherited);
    check_inherited_schema(inherited.schema, plan->data->info().schema, recipe);
  }
  const MemoryPlan memory = plan ? planned_memory(*plan, options.session.hardware, stated)
                                 : MemoryPlan{.grains_in_flight = stated};
  const int64_t in_flight = memory.grains_in_flight > 0
                                ? memory.grains_in_flight
                                : default_cpu_grains_in_flight(layout.threads);
  const Batches batches = plan ? plan->batches : Batches(recipe, samples);
  const LearningRate lr(recipe.lr, batches);
  PlanReport report = {recipe,
                       plan ? &*plan : nullptr,
                       batches,
                       lr,
                       layout,
                       split_of(batches, layout, in_flight),
                       steps.empty() ? steps_to_show(recipe, batches, lr) : steps,
                       memory};
  if (line.has("throughput")) {
    report.scaling.emplace(*plan, cluster, options.session.hardware);
  }
  if (options.json) {
    print_json(plan_json(report));
  } else {
    print_as_text(report);
  }
  return ExitCode::finished;
}

}  // namespace lockstep
