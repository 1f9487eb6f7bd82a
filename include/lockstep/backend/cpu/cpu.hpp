#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/backend/device.hpp"
#include "lockstep/comm/world.hpp"

namespace lockstep {

// Sets the default micro-batch. Workers synchronise after each, and a waiting grain costs only the
// memory of its inputs.
inline constexpr int64_t cpu_grains_per_worker = 8;

// The cores that the calling thread may run on.
std::vector<int> allowed_cores();

// How many of a micro-batch's grains a rank runs at once, each on a team of its threads.
int64_t cpu_teams(int64_t threads, int64_t grains);

// `threads` workers, the calling thread among them. A pass over fewer floats than `min_piece_cost`
// takes less time than handing it to another core; tests lower it, so that small ops are shared
// too.
std::unique_ptr<Device> make_cpu_device(World& world, int threads, int64_t min_piece_cost = 16384);

// Both structs hold totals since Device::load().
struct CommCosts {
  double seconds_in_flight = 0;      // in which some bucket was being reduced, overlapped or not
  int64_t bytes_after_backward = 0;  // that were still to send when this rank's last grain ended
};

struct SumCosts {
  double worker_seconds = 0;  // of all workers: adding to the integer sum, converting and clearing
  CommCosts exchange;
};

// `device` must come from make_cpu_device().
SumCosts cpu_sum_costs(const Device& device);

Footprint cpu_footprint(Graph graph, const ModelSpec& spec, Sharding sharding,
                        ProgramOptions options);

// Floating-point operations a second of so many threads, on the vectors that the kernels use.
double measure_fma_peak(int threads);

struct NodeMemory {
  int64_t bytes = 0;
  bool is_limited = false;  // by a control group, as under Slurm or in a container

  // "this node has 23.5 GiB", or "this job may use 4.0 GiB".
  std::string text() const;
};

// What the processes of this job may use together on this node. Tests give their own `root` folder,
// with proc/ and sys/ below it.
NodeMemory node_memory(const std::string& root = "");

}  // namespace lockstep
