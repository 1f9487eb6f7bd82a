#include "lockstep/train/plan_ledger.hpp"

#include <nlohmann/json.hpp>

#include "lockstep/checkpoint/run_folder.hpp"

namespace lockstep {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(KernelPlan, problem, plan, fallback)

void PlanLedger::share() {
  const std::span<const KernelPlan> news = device_.plans().subspan(shared_);
  shared_ += news.size();
  const size_t earlier_departures = record_.departures.size();
  for (const std::string& text : world_.gather(nlohmann::json(news).dump())) {
    for (const KernelPlan& plan : nlohmann::json::parse(text).get<std::vector<KernelPlan>>()) {
      record_kernel_plan(record_, plan.problem, plan.plan);
      if (!plan.fallback.empty() && fallbacks_.insert(plan.fallback).second) {
        observer_.note(plan.fallback);
      }
    }
  }
  for (const Departure& departure : std::span(record_.departures).subspan(earlier_departures)) {
    observer_.warn(departure.text);
  }
}

}  // namespace lockstep
