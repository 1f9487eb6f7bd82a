#include "cli/plan_scaling.hpp"

#include <cmath>
#include <set>

#include "cli/summary.hpp"
#include "lockstep/core/format.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/graph/graph.hpp"

namespace lockstep {
namespace {

constexpr int64_t max_tabled_ranks = 1024;
constexpr double gpu_memory_speed = 3000;
constexpr double core_memory_speed = 40;

Json::Members estimate_members(const StepEstimate& step) {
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

}  // namespace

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

Workload workload_of(const TrainingPlan& job) {
  const ModelSpec& spec = job.model.spec();
  const int64_t batch = job.batches.samples_in(0);
  Workload workload = {.batch = batch,
                       .grain = job.batches.span(0, 0).samples,
                       .floats = spec.parameter_floats,
                       .optimizer_slots = std::ssize(optimizer_slots(job.recipe.optimizer))};
  if (counts_tokens(job.recipe)) {
    workload.longest_sentence = job.recipe.model.text.context;
  }
  Graph graph = job.model.graph(job.largest_grain(), Mode::train);
  const double all_flops = count_flops(graph);
  double flops = 0;
  for (const Node& node : std::vector(graph.nodes)) {
    graph.nodes = {node};
    flops += count_flops(graph);
    if (const auto* place = std::get_if<AddGradient>(&node.op)) {
      const TensorSpec& tensor = spec.parameters[place->parameter];
      workload.gradients.push_back(
          {{tensor.offset, tensor.size()}, all_flops > 0 ? flops / all_flops : 1});
    }
  }
  return workload;
}

ScalingPlan::ScalingPlan(const TrainingPlan& job, Cluster cluster, const HardwareOptions& hardware)
    : on_cpu_(hardware.device == DeviceChoice::cpu),
      unit_(job.data->info().unit),
      cluster_(cluster) {
  cluster_.workers = on_cpu_ ? hardware.layout.threads : 1;
  if (cluster_.memory_speed == 0) {
    cluster_.memory_speed =
        on_cpu_ ? core_memory_speed * double(cluster_.workers) : gpu_memory_speed;
  }
  const ScalingModel model(workload_of(job), cluster_);
  planned_ = model.step(hardware.layout.ranks);
  at_best_grain_ = model.step_at_best_grain(planned_.ranks);

  std::set<int64_t> counts = {planned_.ranks};
  for (int64_t ranks = 1; ranks <= max_tabled_ranks; ranks *= 2) {
    counts.insert(ranks);
  }
  const int64_t grain = planned_.grain;
  const int64_t share = ceil_div(ceil_div(planned_.batch, grain), planned_.ranks) * grain;
  for (const int64_t ranks : counts) {
    rows_.push_back({model.step(ranks), model.step(ranks, ranks * share, grain)});
  }
}

Json ScalingPlan::as_json() const {
  std::vector<Json> same_batch;
  std::vector<Json> same_share;
  for (const Row& row : rows_) {
    same_batch.push_back(Json::object(estimate_members(row.same_batch)));
    same_share.push_back(Json::object(estimate_members(row.same_share)));
  }
  Json::Members members = estimate_members(planned_);
  members.emplace_back("at_advised_grain", Json::object(estimate_members(at_best_grain_)));
  members.emplace_back("same_batch", same_batch);
  members.emplace_back("growing_batch", same_share);
  return Json::object(members);
}

std::string ScalingPlan::assumptions() const {
  return fmt::format(
      "{:g} {}s/s and {:g} GB/s of memory a {}, {} a node at {:g} Gbit/s, {:g} Gbit/s between "
      "nodes, {:g} us a message",
      cluster_.throughput, unit_, cluster_.memory_speed, on_cpu_ ? "rank" : "GPU",
      cluster_.ranks_per_node, cluster_.node_link_speed, cluster_.link_speed, cluster_.latency);
}

std::string ScalingPlan::advice() const {
  const std::string costs = fmt::format(
      "grain {} leaves {} idle and spends {:.1f}% of a step on adding gradients", planned_.grain,
      counted(planned_.idle_workers, on_cpu_ ? "worker" : "GPU"), 100 * planned_.pass_share);
  const std::string more_samples = planned_.batch < planned_.ranks * cluster_.workers
                                       ? "; only a larger --batch gives work to all"
                                       : "";
  if (at_best_grain_.grain == planned_.grain) {
    return costs + ", and no other is 3% faster" + more_samples;
  }
  return fmt::format(
      "{}. --grain {} would be about {:.2f} times as fast{}. The grain is part of the recipe, so "
      "another changes the result",
      costs, at_best_grain_.grain, planned_.seconds / at_best_grain_.seconds, more_samples);
}

void ScalingPlan::print() const {
  fmt::print("\nAn estimate, not a measurement:\n");
  print_field(stdout, "assuming", assumptions());
  print_field(stdout, "step",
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

}  // namespace lockstep
