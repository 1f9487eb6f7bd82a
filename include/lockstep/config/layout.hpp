#pragma once

#include <cstdint>

#include "lockstep/config/batches.hpp"

namespace lockstep {

// How the work is divided. The layout affects speed and memory, but no bit of the result.
struct Layout {
  int64_t ranks = 1;
  int64_t threads = 0;      // of each rank
  int64_t micro_batch = 0;  // samples that a rank holds at once; 0 leaves it open
  int64_t accumulate = 0;   // micro-batches of a rank in each step; 0 leaves it open
};

// Whether the recipe's batch and grain count tokens instead of samples.
bool counts_tokens(const Recipe& recipe);

// Fills in an unset batch size, as ranks x micro-batch x accumulate, and the default grain of a
// model that counts tokens.
void resolve_batch(Recipe& recipe, const Layout& layout);

// How many grains a rank holds at once; 0 if the device is to choose. Refuses a micro-batch below
// the grain, and a layout that contradicts the batch.
int64_t grains_in_flight(const Layout& layout, const Recipe& recipe);

}  // namespace lockstep
