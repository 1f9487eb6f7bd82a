#include "cli/plan_scaling.hpp"

#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "cli/summary.hpp"
#include "lockstep/core/format.hpp"
#include "lockstep/core/text.hpp"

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

ScalingPlan::ScalingPlan(const TrainingPlan& plan, Cluster cluster, const HardwareOptions& hardware)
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
    rows_.push_back({model.step(ranks), model.step(ranks, ranks * share, grain)});
  }
}

Json ScalingPlan::as_json() const {
  Json json = estimate_json(planned_);
  json["at_advised_grain"] = estimate_json(at_best_grain_);
  for (const Row& row : rows_) {
    json["same_batch"].push_back(estimate_json(row.same_batch));
    json["growing_batch"].push_back(estimate_json(row.growing_batch));
  }
  return json;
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
