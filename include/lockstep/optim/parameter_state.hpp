#pragma once

#include <cstdint>
#include <string>

namespace lockstep {

// What a step leaves to the next about one trained tensor, beside its weights and optimizer slots.
// Member names are keys in a checkpoint (record_text.cpp), so they must stay.
struct ParameterState {
  std::string name;
  int64_t updates = 0;   // so far; fewer than the run's, for a tensor that began frozen
  double magnitude = 0;  // of its recent gradients, which sets its quantum; 0 until one is known
};

}  // namespace lockstep
