#pragma once

#include "lockstep/backend/device.hpp"
#include "lockstep/monitor/options.hpp"
#include "lockstep/report/events.hpp"

namespace lockstep {

// Computes statistics of the parameters from host copies. All ranks hold the same, so one suffices.
class ParameterStats {
 public:
  ParameterStats(Device& device, const Model& model, std::vector<Thresholds> thresholds);

  void snapshot_weights();

  // After the step that followed snapshot_weights(): fills in report.parameters, and returns the
  // update ratio of the whole model.
  double summarise(StepReport& report);

  // The name of the parameter whose gradient had the largest norm in the last step.
  std::string largest_gradient();

 private:
  void describe(ParameterSummary& summary, std::span<const float> values, std::span<float> scratch,
                std::vector<double> thresholds) const;
  void add_views(const TensorSpec& parameter, std::vector<ParameterSummary>& summaries);

  Device& device_;
  const Model& model_;
  std::vector<Thresholds> thresholds_;
  ModelState state_;
  std::vector<float> before_;  // the weights before the step, and then scratch
  std::vector<float> gradient_;
};

}  // namespace lockstep
