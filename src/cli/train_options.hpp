#pragma once

#include "cli/hardware.hpp"
#include "cli/summary.hpp"
#include "lockstep/report/console.hpp"
#include "lockstep/train/trainer.hpp"

namespace lockstep {

// `plan` and `bench` take these too, so that one recipe file or command line serves all three.
struct TrainOptions {
  Recipe recipe;
  HardwareOptions hardware;
  LoopOptions operation;
  std::string out;
  std::string validation_data;
  int64_t log_every = 0;
  Progress progress = Progress::automatic;
  double time_limit = 0;
  bool accept_changes = false;
  bool json = false;
};

std::vector<SettingGroup> train_settings(TrainOptions& options);

// Gives the recipe its batch, defaults and absolute paths. Returns how many grains a rank holds at
// once, or 0 to leave that to the device.
int64_t settle_recipe(Recipe& recipe, const Layout& layout);

// The data, the model, and what follows from them on this hardware.
void print_start(std::FILE* stream, const TrainingPlan& job, const Hardware& hardware,
                 Layout layout, int64_t grains_in_flight);

}  // namespace lockstep
