#pragma once

#include <string>
#include <vector>

#include "lockstep/comm/world.hpp"
#include "lockstep/config/recipe.hpp"

namespace lockstep {

// A short training run, and the state hash that every CPU must give it.
struct GoldenRun {
  std::string name;  // "resnet20/bf16"
  Recipe recipe;
  std::string state_hash;  // empty until `make golden` has recorded it
};

// Each built-in model at a small size, in fp32 and bf16.
std::vector<GoldenRun> golden_runs();

// Whether this rank's processor gives them all their hashes. Not collective.
bool gives_golden_hashes(const World& world, int64_t threads);

}  // namespace lockstep
