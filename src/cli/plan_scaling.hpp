#pragma once

#include "lockstep/report/json.hpp"
#include "lockstep/session/hardware.hpp"
#include "lockstep/session/scaling.hpp"

// The part of `plan` that estimates the speed on many ranks.

namespace lockstep {

SettingGroup cluster_settings(Cluster& cluster);

class ScalingPlan {
 public:
  // A rank is a GPU, unless the options ask for the CPU.
  ScalingPlan(const TrainingPlan& plan, Cluster cluster, const HardwareOptions& hardware);

  Json as_json() const;
  void print() const;

 private:
  std::string assumptions() const;
  std::string advice() const;

  struct Row {
    StepEstimate same_batch;
    StepEstimate growing_batch;  // every rank has as many grains as the planned job's busiest
  };

  bool on_cpu_;
  std::string unit_;  // of the batch
  Cluster cluster_;
  StepEstimate planned_;
  StepEstimate at_best_grain_;
  std::vector<Row> rows_;
};

}  // namespace lockstep
