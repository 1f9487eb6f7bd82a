#include "import/aten/step_totals.hpp"

#include <algorithm>
#include <cmath>

#include "import/aten/picks.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::aten {
namespace {

// Null unless the node is this op, and its last argument is of this kind.
template <class Kind>
const Kind* last_argument(const AtenNode& node, const char* op) {
  const bool matches = node.op == op && node.arguments.size() == 2;
  return matches ? std::get_if<Kind>(&node.arguments[1].value) : nullptr;
}

}  // namespace

std::map<int64_t, Reference> shares_in(const AtenGraph& graph) {
  std::map<int64_t, Reference> shares;
  for (const AtenNode& node : graph.nodes) {
    if (const auto* index = last_argument<Size>(node, "lockstep.batch_share.default")) {
      const auto* value = std::get_if<Reference>(&node.arguments[0].value);
      if (value == nullptr || index->fixed < 0 || index->fixed + 1 >= BatchValue::count ||
          graph.mode == "predict") {
        refuse("the captured graph has a batch_share that cannot be counted; export it again");
      }
      shares[index->fixed] = *value;
    }
  }
  return shares;
}

StepTotals reserve_step_totals(Net& net, const Description& description) {
  StepTotals totals;
  totals.assertions[index_claim] = net.reserve_totals(1);
  net.traits.assertions[totals.assertions[index_claim]] = index_claim;
  for (const AtenGraph& graph : description.graphs) {
    for (const auto& [name, value] : graph.metrics) {
      if (!totals.metrics.contains(name)) {
        totals.metrics[name] = net.reserve_totals(2);
      }
    }
    for (const auto& [index, value] : shares_in(graph)) {
      while (std::ssize(net.traits.batch_sums) <= index) {
        net.traits.batch_sums.push_back(net.reserve_totals(1));
      }
    }
    for (const AtenNode& node : graph.nodes) {
      const auto* claim = last_argument<std::string>(node, "_assert_async.msg");
      if (claim != nullptr && !totals.assertions.contains(*claim)) {
        const int64_t total = totals.assertions[*claim] = net.reserve_totals(1);
        net.traits.assertions[total] = valid_utf8(*claim);
      }
    }
  }
  net.traits.reporters.emplace_back([places = totals.metrics](std::span<const double> sums) {
    std::vector<Metric> metrics;
    for (const auto& [name, total] : places) {
      if (sums[total + 1] > 0) {
        metrics.push_back(
            {name, {sums[not_finite_total] > 0 ? NAN : sums[total] / sums[total + 1]}});
      }
    }
    return metrics;
  });
  return totals;
}

}  // namespace lockstep::aten
