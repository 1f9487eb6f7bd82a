// Walks a captured graph, and hands each node that is needed to its op's lowering.

#include <algorithm>
#include <set>

#include "import/aten/call.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"
#include "lockstep/graph/node_order.hpp"

namespace lockstep::aten {
namespace {

// By node, which of its results are read; empty for a node that is not needed.
std::vector<std::vector<bool>> wanted_results(const AtenGraph& graph,
                                              const std::vector<Reference>& results, bool asserts) {
  std::vector<std::vector<bool>> wanted(graph.nodes.size());
  const auto want = [&](const Reference& value) {
    if (value.kind == Reference::Kind::node) {
      wanted[value.index].resize(graph.nodes[value.index].results.size());
      wanted[value.index][value.output] = true;
    }
  };
  std::ranges::for_each(results, want);
  for (size_t at = graph.nodes.size(); at-- > 0;) {
    if (asserts && graph.nodes[at].results.empty()) {
      wanted[at] = {false};
    }
    if (!wanted[at].empty()) {
      for_each_reference(graph.nodes[at].arguments, want);
    }
  }
  return wanted;
}

void require_lowerings(const AtenGraph& graph) {
  std::set<std::string> missing;
  for (const AtenNode& node : graph.nodes) {
    if (find_lowering(node.op) == nullptr) {
      missing.insert(excerpt(node.op));
    }
  }
  if (!missing.empty()) {
    refuse(
        "the model uses ops that this lockstep lacks: {}; export it with the package of the same "
        "release, which names the lines",
        join({missing.begin(), missing.end()}, ", "));
  }
}

Results lower_node(Call& call) {
  const size_t first_new_node = call.builder.graph.nodes.size();
  Results results(call.node->results.size());
  bool is_empty = !results.empty();  // our graphs have no value without elements
  for (size_t k = 0; k < results.size(); ++k) {
    is_empty = is_empty && (!call.wants(k) || element_count(call.shape(k)) == 0);
  }
  if (!is_empty) {
    results = (*find_lowering(call.node->op))(call);
    results.resize(call.node->results.size());
  }
  for (size_t k = 0; k < results.size(); ++k) {
    if (!call.wants(k)) {
      continue;
    }
    const Shape shape = call.shape(k);
    if (element_count(shape) == 0) {
      results[k] = importing::make_constant(call.dtype(k), shape, {});
    } else if (!results[k].defined() || results[k].size() != element_count(shape)) {
      refuse("its result {} is not the {} that the file declares", k, shape_text(shape));
    }
    results[k] = call.reshape(call.cast(results[k], call.dtype(k)), shape);
  }
  std::vector<ValueId> bases(results.size());
  std::ranges::transform(results, bases.begin(), &Proxy::base);
  canonicalize_order(call.builder.graph, first_new_node, bases);
  return results;
}

}  // namespace

const Lowering* find_lowering(const std::string& op) {
  static const Lowerings all = [] {
    Lowerings merged;
    for (const auto list : {pointwise_lowerings, view_lowerings, reduction_lowerings,
                            index_lowerings, layer_lowerings, step_lowerings}) {
      merged.merge(list());
    }
    return merged;
  }();
  auto found = all.find(op);
  found = found != all.end() ? found : all.find(op.substr(0, op.rfind('.')));
  return found != all.end() ? &found->second : nullptr;
}

void lower_graph(Call& call, const AtenGraph& graph, const std::vector<Reference>& results,
                 const std::function<Proxy(const Reference&)>& leaf,
                 const std::function<void(size_t i, const Proxy&)>& ready) {
  require_lowerings(graph);
  std::vector<Results> values(graph.nodes.size());
  call.graph = &graph;
  call.resolve = [&](const Reference& value) {
    return value.kind == Reference::Kind::node ? values[value.index][value.output] : leaf(value);
  };
  std::multimap<size_t, size_t> results_by_node;
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].kind == Reference::Kind::node) {
      results_by_node.emplace(results[i].index, i);
    } else {
      ready(i, leaf(results[i]));
    }
  }
  const std::vector<std::vector<bool>> wanted = wanted_results(graph, results, call.asserts);
  for (size_t at = 0; at < graph.nodes.size(); ++at) {
    if (wanted[at].empty()) {
      continue;
    }
    const AtenNode& node = graph.nodes[at];
    call.node = &node;
    call.wanted = wanted[at];
    call.builder.layer = node.module.empty() ? "model" : node.module;
    try {
      values[at] = lower_node(call);
    } catch (const Error& error) {
      refuse("{} in {} cannot be run: {}", node.op, call.builder.layer, error.what());
    }
    const auto [first, end] = results_by_node.equal_range(at);
    std::for_each(first, end, [&](const auto& entry) {
      ready(entry.second, call.resolve(results[entry.second]));
    });
  }
  call.resolve = nullptr;
}

}  // namespace lockstep::aten
