#pragma once

#include "lockstep/monitor/alerts.hpp"
#include "lockstep/monitor/parameter_stats.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

// Chooses the steps to look into, and adds what it sees to their reports. It only reads, and only
// rank 0 has one. Steps count from 1 here, as in the reports.
class Monitor {
 public:
  Monitor(const MonitorOptions& options, Device& device, const TrainingPlan& job,
          AlertMemory& memory);

  StatsScope stats(int64_t step) const;
  void before(int64_t step);
  void after(StepReport& report);

 private:
  bool is_alerting() const { return memory_.raised_step > 0; }
  bool logs_parameters(int64_t step) const;
  bool measures_update(int64_t step) const;

  const MonitorOptions& options_;
  const TrainingPlan& job_;
  AlertMemory& memory_;
  Alerts alerts_;
  ParameterWatch parameters_;
  double seconds_before_ = 0;
};

}  // namespace lockstep
