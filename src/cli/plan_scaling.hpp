#pragma once

#include "cli/hardware.hpp"
#include "cli/scaling.hpp"
#include "lockstep/report/json.hpp"
#include "lockstep/runtime/training_plan.hpp"

// The part of `plan` that estimates the speed on many ranks.

namespace lockstep {

SettingGroup cluster_settings(Cluster& cluster);

Workload workload_of(const TrainingPlan& job);

class ScalingPlan {
 public:
  // A rank is a GPU, unless the options ask for the CPU.
  ScalingPlan(const TrainingPlan& job, Cluster cluster, const HardwareOptions& hardware);

  Json as_json() const;
  void print() const;

 private:
  std::string assumptions() const;
  std::string advice() const;

  struct Row {
    StepEstimate same_batch;
    StepEstimate same_share;  // each rank has as many grains as the busiest of the planned job
  };

  bool on_cpu_;
  std::string unit_;  // of the batch
  Cluster cluster_;
  StepEstimate planned_;
  StepEstimate at_best_grain_;
  std::vector<Row> rows_;
};

}  // namespace lockstep
