#pragma once

#include <set>
#include <string>

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/runtime/grain_runner.hpp"

namespace lockstep {

// Keeps the run's record of the plans that a GPU's libraries chose. A rank compiles a shape when it
// first meets it, so the ranks compare their plans as they go, not once at the start.
class PlanLedger {
 public:
  PlanLedger(const RankContext& context, RunRecord& record, Observer& observer)
      : world_(context.world), device_(context.device), record_(record), observer_(observer) {}

  // Whether this rank has plans that it has not shared.
  bool has_news() const { return shared_ < device_.plans().size(); }
  // Records all ranks' new plans, and reports each conflict and each kind of fallback. Collective.
  void share();

 private:
  World& world_;
  const Device& device_;
  RunRecord& record_;
  Observer& observer_;
  size_t shared_ = 0;
  std::set<std::string> fallbacks_;
};

}  // namespace lockstep
