#include "lockstep/session/memory_plan.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>
#include <utility>

#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

constexpr int64_t float_bytes = sizeof(float);
// The rest is for the system and the page cache, or for a GPU library's workspaces.
constexpr double comfortable_share = 0.92;
constexpr int64_t message_buffer_bytes = 24 << 20;  // MPI's and ours, as measured
constexpr int64_t max_advised_ranks = 1 << 16;

class MemoryPlanner {
 public:
  MemoryPlanner(const TrainingPlan& plan, const HardwareOptions& options,
                const RankResources& resources)
      : plan_(plan), spec_(plan.model.spec()), options_(options), resources_(resources) {}

  // From the fastest to the most sparing. Sharding the state costs nothing. Fewer grains at once
  // and pauses for saving cost little, recomputing up to a third, and sharded sums traffic for each
  // grain.
  std::vector<MemoryPlan> ways(int64_t ranks) const {
    const ShardChoice shard = ranks == 1 ? ShardChoice::off : options_.shard;
    const bool has_one_grain = plan_.batches.grains_in(0) <= ranks;
    const bool may_narrow = !resources_.is_gpu && resources_.grains_in_flight == 0;
    std::vector<MemoryPlan> all;
    for (unsigned savings = 0; savings < 32; ++savings) {
      const auto has = [&](int bit) { return (savings >> bit & 1) != 0; };
      const auto [shards, narrows, pauses, recomputes, shards_sums] =
          std::array{has(0), has(1), has(2), has(3), has(4)};
      const bool is_allowed =
          (shard == ShardChoice::automatic || shards == (shard != ShardChoice::off)) &&
          (shards_sums ? shards : shard != ShardChoice::full) && (!narrows || may_narrow) &&
          options_.recompute != (recomputes ? RecomputeChoice::off : RecomputeChoice::on);
      const bool is_full = shards_sums || (shards && has_one_grain);
      if (is_allowed) {
        all.push_back({is_full  ? Sharding::full
                       : shards ? Sharding::state
                                : Sharding::none,
                       recomputes, !pauses, is_full || narrows ? 1 : resources_.grains_in_flight,
                       resources_});
      }
    }
    return all;
  }

  // Fills in the way's memory, and returns the share that it takes of the host's or the GPU's.
  double share_taken(MemoryPlan& way, int64_t ranks) {
    const StateLayout layout = largest_layout(way.sharding, ranks);
    way.memory = {.process = process_bytes_, .state = layout.device_bytes()};
    way.memory.process += ranks > 1 ? message_buffer_bytes : 0;
    if (way.sharding == Sharding::full) {  // for the zeros of a round without a grain
      way.memory.state +=
          2 * float_bytes * std::min(layout.own().count, StateLayout::Part::max_floats);
    }
    for (const StateArray array : state_arrays) {
      const int64_t floats =
          array == StateArray::parameters ? layout.own().count : layout.held_floats(array);
      way.memory.snapshot += resources_.saves && way.has_snapshot ? floats * float_bytes : 0;
    }
    // The graph of an absurd model could take long to plan.
    if (weights_fit()) {
      add_grains(way, layout, ranks);
    }
    // Of a state that is not sharded, only rank 0 takes a snapshot.
    const RankMemory& memory = way.memory;
    const int64_t snapshots = way.sharding == Sharding::none ? 1 : resources_.ranks_on_host;
    const int64_t on_host = memory.process + (resources_.is_gpu ? 0 : memory.on_device());
    const auto share = [](int64_t needed, int64_t there) {
      return static_cast<double>(needed) / static_cast<double>(there);
    };
    return std::max(share(on_host * resources_.ranks_on_host + memory.snapshot * snapshots,
                          resources_.host_bytes),
                    resources_.is_gpu ? share(memory.on_device(), resources_.gpu_bytes) : 0);
  }

  std::string obstacle(const MemoryPlan& way) {
    const RankMemory& memory = way.memory;
    const std::string grain = memory.activations > 0
                                  ? fmt::format(", {} for a grain", bytes_text(memory.activations))
                                  : "";
    return fmt::format(
        "a model of {} needs at least {} on {} ({} of state{}), but {}. {}",
        counted(spec_.parameter_count(), "parameter"), bytes_text(way.needed_bytes()),
        options_.layout.ranks == 1 ? "its one rank"
                                   : "each of " + counted(options_.layout.ranks, "rank"),
        bytes_text(memory.state + memory.copies), grain, supply_text(), advice());
  }

 private:
  StateLayout largest_layout(Sharding sharding, int64_t ranks) const {
    StateLayout::Options options = {optimizer_slots(plan_.recipe.optimizer).size(),
                                    spec_.average_floats > 0, sharding, ranks};
    options.rank = StateLayout(spec_, options).rank_with_largest_shard();
    return {spec_, options};
  }

  bool weights_fit() const {
    const int64_t bytes = (spec_.parameter_floats + spec_.buffer_floats) * float_bytes;
    return bytes <= (resources_.is_gpu ? resources_.gpu_bytes : resources_.host_bytes);
  }

  const Footprint& footprint(const MemoryPlan& way) {
    const Sharding sharding = way.sharding == Sharding::full ? way.sharding : Sharding::none;
    const auto [found, is_new] = footprints_.try_emplace({sharding, way.recomputes});
    if (is_new) {
      found->second = footprint_of(plan_.model.graph(plan_.largest_grain(), Mode::train), sharding,
                                   {way.recomputes});
    }
    return found->second;
  }

  Footprint footprint_of(Graph graph, Sharding sharding, ProgramOptions program) const {
    if (!resources_.is_gpu) {
      return cpu_footprint(std::move(graph), spec_, sharding, program);
    }
    if (const auto found = cuda_footprint(graph, spec_, sharding, program, options_.cuda.paths)) {
      return *found;
    }
    // A CPU keeps all activations in fp32, so its figure is the higher.
    const int64_t copy_bytes = is_half(graph.autocast_dtype) ? 2 * spec_.parameter_count() : 0;
    const Footprint on_cpu = cpu_footprint(std::move(graph), spec_, sharding, program);
    return {copy_bytes, on_cpu.grain_bytes, 0, on_cpu.input_bytes};
  }

  // Muon's graph takes a grain's place. It holds the rank's directions, and a few more matrices.
  int64_t muon_bytes(Range own) const {
    int64_t all = 0;
    int64_t largest = 0;
    for (const TensorSpec& tensor : spec_.parameters) {
      const int64_t floats =
          tensor.is_muon_matrix ? overlap(own, {tensor.offset, tensor.size()}).count : 0;
      all += floats;
      largest = std::max(largest, floats);
    }
    return (all + 4 * largest) * float_bytes;
  }

  // A GPU runs more grains at once only where there is room.
  void add_grains(MemoryPlan& way, const StateLayout& layout, int64_t ranks) {
    const Footprint& needs = footprint(way);
    const int64_t threads = resources_.is_gpu ? 1 : resources_.threads;
    const int64_t in_flight = std::min(
        way.grains_in_flight > 0 ? way.grains_in_flight : default_cpu_grains_in_flight(threads),
        ceil_div(plan_.batches.grains_in(0), ranks));
    way.memory.copies = needs.copy_bytes;
    way.memory.activations = std::max(needs.grain_bytes, muon_bytes(layout.own())) +
                             (cpu_teams(threads, in_flight) - 1) * needs.grain_bytes +
                             threads * needs.thread_bytes;
    // One micro-batch runs while the next is read.
    way.memory.process += 2 * in_flight * needs.input_bytes;
  }

  std::string supply_text() const {
    if (resources_.is_gpu) {
      return fmt::format("a rank can use {} of GPU memory", bytes_text(resources_.gpu_bytes));
    }
    if (options_.memory_bytes > 0) {
      return fmt::format("--memory is {}", bytes_text(options_.memory_bytes));
    }
    const int64_t ranks = resources_.ranks_on_host;
    return node_memory().text() + (ranks > 1 ? " for " + counted(ranks, "rank") : "");
  }

  std::string advice() {
    const auto would_do = [&](int64_t ranks) {
      std::vector<MemoryPlan> all = ways(ranks);
      return std::ranges::any_of(
          all, [&](MemoryPlan& way) { return share_taken(way, ranks) <= comfortable_share; });
    };
    const std::pair stated = {options_.shard, options_.recompute};
    options_.shard = ShardChoice::automatic;
    options_.recompute = RecomputeChoice::automatic;
    const std::string unless = stated.first == ShardChoice::off        ? "--shard off"
                               : stated.second == RecomputeChoice::off ? "--recompute off"
                                                                       : "";
    int64_t too_few = options_.layout.ranks;
    if (!unless.empty() && would_do(too_few)) {
      return "It would fit without " + unless;
    }
    if (!weights_fit() || !would_do(max_advised_ranks)) {
      return fmt::format(
          "No number of such ranks would do, since each holds all the weights and a grain; make it "
          "smaller, lower --grain, or {}",
          resources_.is_gpu              ? "use a larger GPU"
          : resources_.ranks_on_host > 1 ? "run fewer ranks a node, with more threads"
                                         : "ask for more memory");
    }
    int64_t enough = max_advised_ranks;
    while (too_few + 1 < enough) {
      const int64_t middle = (too_few + enough) / 2;
      (would_do(middle) ? enough : too_few) = middle;
    }
    return fmt::format("It would fit on {} such ranks{}", count_text(enough),
                       unless.empty() ? "" : ", without " + unless);
  }

  const TrainingPlan& plan_;
  const ModelSpec& spec_;
  HardwareOptions options_;
  RankResources resources_;
  // With the data open, this process holds all that a run does beside the other parts.
  int64_t process_bytes_ = peak_resident_bytes();
  std::map<std::pair<Sharding, bool>, Footprint> footprints_;
};

}  // namespace

RankResources resources_of(const HardwareOptions& options, int64_t gpu_bytes,
                           int64_t ranks_on_host) {
  RankResources resources = {.is_gpu = gpu_bytes > 0,
                             .gpu_bytes = gpu_bytes,
                             .host_bytes = node_memory().bytes,
                             .ranks_on_host = ranks_on_host};
  if (const int64_t stated = options.memory_bytes; stated > 0 && resources.is_gpu) {
    resources.gpu_bytes = std::min(gpu_bytes, stated - gpu_reserve(stated));
  } else if (stated > 0) {
    resources.host_bytes = stated;
    resources.ranks_on_host = 1;
  }
  return resources;
}

int64_t MemoryPlan::needed_bytes() const {
  return memory.on_device() + (resources.is_gpu ? 0 : memory.on_host());
}

std::string MemoryPlan::text() const {
  const std::string shards = sharding == Sharding::none    ? "not sharded"
                             : sharding == Sharding::state ? "sharded optimizer"
                                                           : "sharded optimizer and sums";
  return shards + (recomputes ? ", activations recomputed" : ", activations kept") +
         (has_snapshot ? "" : ", training waits for each save");
}

MemoryPlan plan_memory(World& world, const TrainingPlan& plan, const HardwareOptions& options,
                       const RankResources& resources) {
  const int64_t ranks = options.layout.ranks;
  MemoryPlanner planner(plan, options, resources);
  std::vector<MemoryPlan> ways = planner.ways(ranks);
  // Where no way leaves room, it takes the one that comes nearest.
  MemoryPlan* chosen = ways.data();
  double least = INFINITY;
  for (MemoryPlan& way : ways) {
    uint32_t bits = 0;  // those of positive floats have the floats' order
    world.together([&] {
      bits = std::bit_cast<uint32_t>(static_cast<float>(planner.share_taken(way, ranks)));
    });
    world.max({&bits, 1});
    if (const double share = std::bit_cast<float>(bits); share < least) {
      least = share;
      chosen = &way;
    }
    if (least <= comfortable_share) {
      break;
    }
  }
  if (planner.share_taken(*chosen, ranks) > 1) {
    chosen->obstacle = planner.obstacle(*chosen);
  }
  return *chosen;
}

}  // namespace lockstep
