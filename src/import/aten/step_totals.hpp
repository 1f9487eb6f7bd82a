#pragma once

#include <map>
#include <string>

#include "import/aten/file.hpp"
#include "lockstep/nn/net.hpp"

namespace lockstep::aten {

// Where a captured model's graphs add to the totals. It is the same for all modes and grains.
struct StepTotals {
  std::map<std::string, int64_t> metrics;  // by name; the next total counts its samples
  std::map<std::string, int64_t> assertions;
};

// Also sets the net's traits: its batch sums, assertions and reporters.
StepTotals reserve_step_totals(Net& net, const Description& description);

// By index, the value that each batch_share of the graph sums.
std::map<int64_t, Reference> shares_in(const AtenGraph& graph);

}  // namespace lockstep::aten
