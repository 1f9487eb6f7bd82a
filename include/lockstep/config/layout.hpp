#pragma once

#include <cstdint>

#include "lockstep/config/batches.hpp"

namespace lockstep {

// How the work is spread. It decides speed and memory, and never a bit of the result.
struct Layout {
  int64_t ranks = 1;
  int64_t threads = 0;      // of each rank
  int64_t micro_batch = 0;  // samples that a rank holds at once; 0 leaves it open
  int64_t accumulate = 0;   // micro-batches of a rank in each step; 0 leaves it open
};

// Whether its batch and grain count tokens instead of samples.
bool counts_tokens(const Recipe& recipe);

// The batch of a new run that names none.
int64_t implied_batch(const Layout& layout, int64_t grain);

// Gives such a run that batch, and a default grain to a model whose grains count tokens.
void settle_batch(Recipe& recipe, const Layout& layout);

// How many grains a rank holds at once; 0 if the layout leaves that to the device. Refuses a
// micro-batch below the grain, and a layout that contradicts the batch.
int64_t grains_in_flight(const Layout& layout, const Recipe& recipe);

}  // namespace lockstep
