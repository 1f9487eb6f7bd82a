#pragma once

#include "lockstep/monitor/alerts.hpp"
#include "lockstep/monitor/parameter_stats.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

// Chooses the steps to monitor, and adds statistics and alerts to their reports. It never changes
// the state, and only rank 0 has one. Steps count from 1 here, as in the reports.
class Monitor {
 public:
  Monitor(const MonitorOptions& options, Device& device, const TrainingPlan& plan,
          AlertMemory& memory);

  StatsScope stats(int64_t step) const;
  void before(int64_t step);
  void after(StepReport& report);

 private:
  bool is_alerting() const { return memory_.raised_step > 0; }
  bool logs_parameters(int64_t step) const;
  bool measures_update(int64_t step) const;

  const MonitorOptions& options_;
  const TrainingPlan& plan_;
  AlertMemory& memory_;
  Alerts alerts_;
  ParameterStats parameters_;
  double seconds_before_ = 0;
};

}  // namespace lockstep
