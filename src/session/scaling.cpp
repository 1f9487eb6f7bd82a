#include "lockstep/session/scaling.hpp"
#include "lockstep/backend/cpu/cpu.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "lockstep/config/layout.hpp"
#include "lockstep/core/elementary.hpp"
#include "lockstep/core/shape.hpp"
#include "lockstep/graph/graph.hpp"
#include "lockstep/optim/optimizer.hpp"

namespace lockstep {
namespace {

// `one_each` gives every worker one grain.
std::vector<int64_t> grains_to_try(const Workload& workload, int64_t one_each) {
  std::vector<int64_t> grains;
  if (workload.longest_sentence > 0) {
    for (int64_t count = 1; count * workload.longest_sentence <= workload.batch; ++count) {
      if (workload.batch % count == 0) {
        grains.push_back(workload.batch / count);
      }
    }
    return grains;
  }
  grains.push_back(one_each);
  for (int64_t grain = 1; grain < one_each; grain *= 2) {
    grains.push_back(grain);
  }
  return grains;
}

}  // namespace

Workload workload_of(const TrainingPlan& plan) {
  const ModelSpec& spec = plan.model.spec();
  const int64_t batch = plan.batches.samples_in(0);
  Workload workload = {.batch = batch,
                       .grain = plan.batches.span(0, 0).samples,
                       .floats = spec.parameter_floats,
                       .optimizer_slots = std::ssize(optimizer_slots(plan.recipe.optimizer))};
  if (counts_tokens(plan.recipe)) {
    constexpr int64_t usual_limit = 256;
    const int64_t context = plan.recipe.model.text.context;
    workload.longest_sentence = context > 0 ? context : usual_limit;
  }
  const Graph graph = plan.model.graph(plan.largest_grain(), Mode::train);
  const double all_flops = count_flops(graph);
  double flops = 0;
  for (const Node& node : graph.nodes) {
    flops += graph.facts(node).flops;
    if (const auto* place = std::get_if<AddGradient>(&node.op)) {
      const TensorSpec& tensor = spec.parameters[place->parameter];
      workload.gradients.push_back(
          {{tensor.offset, tensor.size()}, all_flops > 0 ? flops / all_flops : 1});
    }
  }
  return workload;
}

ScalingModel::ScalingModel(Workload workload, const Cluster& cluster)
    : workload_(std::move(workload)), cluster_(cluster) {
  // The sums are read and cleared, the gradient is written and read, and the state is rewritten.
  const int64_t update_bytes = workload_.floats * (16 + 8 + 8 * (1 + workload_.optimizer_slots));
  const double bytes_per_second = cluster.memory_speed * 1e9;
  update_seconds_ = double(update_bytes) / bytes_per_second;
  pass_seconds_ =
      double(workload_.floats * pass_bytes_per_float) * double(cluster.workers) / bytes_per_second;

  // The rest of the measured step is the samples' work. If next to nothing is left, the model's
  // state must fit in a cache, where the update and the passes are faster.
  const double alone = double(workload_.batch) / cluster.throughput;
  const double own_rounds = rounds(1, workload_.batch, workload_.grain);
  const double fit = std::min(1.0, 0.9 * alone / (update_seconds_ + own_rounds * pass_seconds_));
  update_seconds_ *= fit;
  pass_seconds_ *= fit;
  sample_seconds_ =
      ((alone - update_seconds_) / own_rounds - pass_seconds_) / double(workload_.grain);
}

// A round on a team counts for less than one, by Amdahl's law.
double ScalingModel::rounds(int64_t ranks, int64_t batch, int64_t grain) const {
  constexpr double serial_share = 0.1;
  const int64_t grains = ceil_div(ceil_div(batch, grain), ranks);
  const int64_t teams = cpu_teams(cluster_.workers, grains);
  const int64_t team_size = cluster_.workers / teams;
  return double(ceil_div(grains, teams)) * (serial_share + (1 - serial_share) / double(team_size));
}

StepEstimate ScalingModel::step(int64_t ranks, int64_t batch, int64_t grain) const {
  const double own_rounds = rounds(ranks, batch, grain);
  const double round_seconds = pass_seconds_ + sample_seconds_ * double(grain);
  StepEstimate step = {.ranks = ranks, .batch = batch, .grain = grain};
  step.idle_workers = std::max<int64_t>(ranks - ceil_div(batch, grain), 0) * cluster_.workers;
  step.exposed_seconds =
      ranks > 1 ? exposed_seconds(ranks, std::min(own_rounds, 1.0) * round_seconds) : 0;
  step.seconds = own_rounds * round_seconds + step.exposed_seconds + update_seconds_;
  step.pass_share = own_rounds * pass_seconds_ / step.seconds;
  step.efficiency = step.samples_per_second() / (double(ranks) * cluster_.throughput);
  return step;
}

// A bucket is sent when the last round has completed it and the bucket before it has arrived.
double ScalingModel::exposed_seconds(int64_t ranks, double round_seconds) const {
  // A ring enters and leaves each node once, and runs at the speed of its slowest link.
  const double between_nodes = ranks > cluster_.ranks_per_node ? cluster_.link_speed : INFINITY;
  const double within_node = cluster_.ranks_per_node > 1 ? cluster_.node_link_speed : INFINITY;
  const double bytes_per_second = std::min(between_nodes, within_node) * 1e9 / 8;
  const double latency = cluster_.latency * 1e-6;

  double clock = 0;
  for (const Range& bucket : gradient_buckets(workload_.floats, ranks)) {
    // The reduce-scatter sends ranks - 1 shards of 64-bit sums, and the all-gather as many in fp32.
    const double shard_bytes = double(bucket.count) / double(ranks) * (8 + 4);
    clock = std::max(clock, complete_at(bucket) * round_seconds);
    clock += double(ranks - 1) * (2 * latency + shard_bytes / bytes_per_second);
  }
  // The totals, the largest magnitudes and the agreement to go on each take a tree all-reduce.
  const double small_sums = 3 * 2 * double(std::bit_width(uint64_t(ranks - 1))) * latency;
  return std::max(clock - round_seconds, 0.0) + small_sums;
}

double ScalingModel::complete_at(Range bucket) const {
  double latest = 0;
  for (const auto& [floats, complete] : workload_.gradients) {
    if (floats.first < bucket.first + bucket.count && bucket.first < floats.first + floats.count) {
      latest = std::max(latest, complete);
    }
  }
  return latest;
}

StepEstimate ScalingModel::step_at_best_grain(int64_t ranks) const {
  const int64_t batch = workload_.batch;
  const int64_t one_each = ceil_div(batch, ranks * cluster_.workers);
  std::vector<StepEstimate> steps = {step(ranks)};
  for (const int64_t grain : grains_to_try(workload_, one_each)) {
    steps.push_back(step(ranks, batch, grain));
  }
  const double fastest = std::ranges::min(steps, {}, &StepEstimate::seconds).seconds;
  std::erase_if(steps, [&](const StepEstimate& other) { return other.seconds > 1.03 * fastest; });
  return std::ranges::min(steps, {}, [&](const StepEstimate& other) {
    return std::abs(elementary::log(double(other.grain) / double(workload_.grain)));
  });
}

}  // namespace lockstep
