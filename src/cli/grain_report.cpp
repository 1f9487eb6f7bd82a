#include "cli/grain_report.hpp"

#include <algorithm>
#include <set>

#include "cli/summary.hpp"
#include "lockstep/core/format.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

Json kernel_plan_json(const KernelPlan& plan) {
  return {{"problem", plan.problem}, {"plan", plan.plan}, {"fallback", plan.fallback}};
}

Json fault_json(size_t index, const CheckedInstruction& checked) {
  Json fault = {{"index", index},
                {"op", checked.op},
                {"layer", checked.layer},
                {"inputs", checked.inputs},
                {"outputs", checked.outputs},
                {"plans", Json::array()},
                {"error", checked.difference.error},
                {"limit", checked.difference.limit}};
  for (const KernelPlan& plan : checked.plans) {
    fault["plans"].push_back(kernel_plan_json(plan));
  }
  for (const Difference::Element& element : checked.difference.worst) {
    fault["worst"].push_back({{"output", element.output},
                              {"at", element.at},
                              {"got", element.got},
                              {"expected", element.expected}});
  }
  return fault;
}

// JSON has null for a number that is not finite.
std::string figure_text(const Json& number) {
  return number.is_null() ? "NaN or Inf" : fmt::format("{:.4g}", number.get<double>());
}

std::string fault_text(const Json& fault) {
  const auto text = [&](const char* key) { return fault[key].get<std::string>(); };
  const auto list = [&](const char* key) { return join(fault[key], ", "); };
  std::string lines = fmt::format(
      "op {}, {} in layer {}\n  inputs: {}\n  outputs: {}\n  error: {} of its size, where {} is "
      "allowed and no element may be far off",
      fault["index"].get<int>(), text("op"), text("layer"), list("inputs"), list("outputs"),
      figure_text(fault["error"]), figure_text(fault["limit"]));
  for (const Json& plan : fault["plans"]) {
    lines += fmt::format("\n  plan: {} for {}", plan["plan"].get<std::string>(),
                         plan["problem"].get<std::string>());
  }
  for (const Json& element : fault["worst"]) {
    if (element["got"] != element["expected"]) {
      lines += fmt::format("\n  element {} of {} is {}, not {}", element["at"].get<int64_t>(),
                           element["output"].get<std::string>(), figure_text(element["got"]),
                           figure_text(element["expected"]));
    }
  }
  return lines;
}

}  // namespace

Json grain_report_json(const GrainReport& report) {
  Json json = {{"passed", report.repeats},
               {"repeats", report.repeats},
               {"first_bad", nullptr},
               {"plans", Json::array()}};
  std::set<std::string> problems;
  for (size_t index = 0; index < report.instructions.size(); ++index) {
    const CheckedInstruction& checked = report.instructions[index];
    json["ops"].push_back({{"index", index},
                           {"op", checked.op},
                           {"layer", checked.layer},
                           {"compared", checked.is_compared},
                           {"differs", checked.difference.is_fault},
                           {"error", checked.difference.error},
                           {"hash", checked.hash},
                           {"seconds", checked.seconds}});
    if (checked.difference.is_fault && json["first_bad"].is_null()) {
      json["passed"] = false;
      json["first_bad"] = fault_json(index, checked);
    }
    for (const KernelPlan& plan : checked.plans) {
      if (problems.insert(plan.problem).second) {
        json["plans"].push_back(kernel_plan_json(plan));
      }
    }
  }
  return json;
}

void print_grain_report(std::FILE* stream, const Json& report) {
  std::set<std::string> fallbacks = {""};
  for (const Json& plan : report["plans"]) {
    if (fallbacks.insert(plan["fallback"]).second) {
      print_field(stream, "fallback", plan["fallback"]);
    }
  }
  const auto count = [&](const char* key) {
    return std::ranges::count_if(report["ops"], [&](const Json& op) { return op[key] == true; });
  };
  const int rank = report["rank"];
  print_field(stream, "ops",
              report["first_bad"].is_null()
                  ? fmt::format("ok: {} match the CPU on the same inputs", count("compared"))
                  : fmt::format("FAILED: {} of {} differ from the CPU on rank {}. The first is {}",
                                count("differs"), count("compared"), rank,
                                fault_text(report["first_bad"])));
  print_field(
      stream, "repeats",
      report["repeats"] == true
          ? "ok: several grains at once give the same bits"
          : fmt::format("FAILED: on rank {}, several grains at once give other bits", rank));
  if (report["passed"] == false && report["device"] == "cuda") {
    print_field(stream, "next", "try --kernels plain, and then one switch at a time");
  }
}

}  // namespace lockstep
