#pragma once

#include <string>

#include "lockstep/backend/device.hpp"
#include "lockstep/config/settings.hpp"
#include "lockstep/monitor/alerts.hpp"
#include "lockstep/report/events.hpp"
#include "lockstep/runtime/grain_runner.hpp"
#include "lockstep/runtime/training_plan.hpp"

namespace lockstep {

// The monitor counts the values above each threshold, in the parameters that match.
struct Thresholds {
  std::string pattern;
  std::vector<double> values;
};

struct MonitorOptions {
  int64_t every = 100;  // steps; 0 turns the alerts off too
  bool whole_maps = false;
  std::vector<Thresholds> thresholds;
};

SettingGroup monitor_settings(MonitorOptions& options);

// Refuses a pattern that matches neither a trained parameter nor a view of one.
void check_thresholds(const MonitorOptions& options, const Model& model);

// Chooses the steps to monitor, and adds statistics and alerts to their reports. It never changes
// the state, and only rank 0 has one. Steps count from 1 here, as in the reports.
class Monitor {
 public:
  Monitor(const MonitorOptions& options, Device& device, const TrainingPlan& plan,
          AlertMemory& memory);

  StatsScope stats(int64_t step) const;
  // Whether before() and after() will have the device measure the step's update.
  bool measures_update(int64_t step) const;
  void before(int64_t step);
  void after(StepReport& report);

 private:
  bool is_alerting() const { return memory_.raised_step > 0; }
  bool logs_parameters(int64_t step) const;
  double summarise_parameters(StepReport& report);
  std::string largest_gradient();

  const MonitorOptions& options_;
  Device& device_;
  const TrainingPlan& plan_;
  AlertMemory& memory_;
  std::vector<StatisticsRequest> requests_;  // by parameter
  double seconds_before_ = 0;
};

// Statistics of each monitored layer over the global batch. `own` has the outputs of this rank's
// grains. Collective.
std::vector<Activation> pool_activations(World& world, const Model& model, const GrainOutputs& own);

struct Fault {
  std::string text;  // the op, its inputs' ranges and the data rows; empty if no grain showed one
  bool is_in_data = false;
};

// Runs a step's grains again, op by op, to find where its first NaN or infinity arose. Collective;
// every rank gets the fault of the first grain that has one. The device's sums are lost.
Fault replay_step(const RankContext& context, const TrainingPlan& plan, GrainRunner& runner,
                  const StepConstants& constants);

}  // namespace lockstep
