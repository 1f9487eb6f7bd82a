#pragma once

#include <cstdint>
#include <vector>

#include "lockstep/comm/world.hpp"
#include "lockstep/runtime/training_plan.hpp"

// An estimate of a step's time on many ranks, from the speed of one. docs/performance.md gives the
// model, what it leaves out, and how it compares with measurements.

namespace lockstep {

// Each grain reads its fp32 gradient, and reads and writes the 64-bit sums.
inline constexpr int64_t pass_bytes_per_float = 4 + 2 * 8;

struct Cluster {
  double throughput = 0;    // samples a second of one rank alone, with the recipe's batch and grain
  int64_t workers = 1;      // grains that a rank runs side by side
  double memory_speed = 0;  // GB/s of one rank
  int64_t ranks_per_node = 8;     // ranks of one node share its link to the others
  double link_speed = 100;        // Gbit/s out of a node
  double node_link_speed = 1000;  // Gbit/s out of a rank, within its node
  double latency = 5;             // microseconds of a message
};

struct Workload {
  // A parameter, and the share of a grain's work after which its gradient is complete.
  struct Gradient {
    Range floats;
    double complete_at = 1;
  };

  int64_t batch = 0;
  int64_t grain = 0;
  int64_t floats = 0;
  int64_t optimizer_slots = 0;
  std::vector<Gradient> gradients;
  // A grain of tokens must divide the batch and hold a sentence of this length. 0 for samples.
  int64_t longest_sentence = 0;
};

Workload workload_of(const TrainingPlan& plan);

struct StepEstimate {
  int64_t ranks = 1;
  int64_t batch = 0;
  int64_t grain = 0;
  int64_t idle_workers = 0;
  double seconds = 0;
  double exposed_seconds = 0;  // of communication that the backward pass does not hide
  double pass_share = 0;       // of the step, for the grains' passes over the gradient
  double efficiency = 0;       // the speed, over `ranks` times that of one rank

  double samples_per_second() const { return static_cast<double>(batch) / seconds; }
};

class ScalingModel {
 public:
  ScalingModel(Workload workload, const Cluster& cluster);

  StepEstimate step(int64_t ranks, int64_t batch, int64_t grain) const;
  // With the recipe's batch and grain.
  StepEstimate step(int64_t ranks) const { return step(ranks, workload_.batch, workload_.grain); }
  // With the grain that is nearest to the recipe's, of those within 3% of the fastest.
  StepEstimate step_at_best_grain(int64_t ranks) const;

 private:
  double rounds(int64_t ranks, int64_t batch, int64_t grain) const;
  double exposed_seconds(int64_t ranks, double round_seconds) const;
  double complete_at(Range bucket) const;

  Workload workload_;
  Cluster cluster_;
  // In a round, each worker of a rank runs one grain.
  double update_seconds_;  // of a step
  double pass_seconds_;    // of a round
  double sample_seconds_;  // of a round, for each sample of its grain
};

}  // namespace lockstep
