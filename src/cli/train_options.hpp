#pragma once

#include "lockstep/report/console.hpp"
#include "lockstep/session/session.hpp"

namespace lockstep {

// `plan` and `bench` take these too, so that one recipe file or command line serves all three.
struct TrainOptions {
  Recipe recipe;
  SessionOptions session;
  std::string validation_data;
  Progress progress = Progress::automatic;
  double time_limit = 0;
  bool json = false;
};

std::vector<SettingGroup> train_settings(TrainOptions& options);
SettingGroup hardware_settings(HardwareOptions& options);
// With the options that matter only where there are gradients.
SettingGroup training_hardware_settings(HardwareOptions& options);

}  // namespace lockstep
