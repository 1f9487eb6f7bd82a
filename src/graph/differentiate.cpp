#include <algorithm>

#include "lockstep/graph/builder.hpp"
#include "lockstep/graph/node_order.hpp"

namespace lockstep {
namespace {

std::vector<bool> values_that_depend_on(const Graph& graph, const std::vector<ValueId>& leaves) {
  std::vector<bool> depends(graph.values.size());
  for (const ValueId leaf : leaves) {
    depends[leaf] = true;
  }
  for (const Node& node : graph.nodes) {
    const auto* reshape = std::get_if<Reshape>(&node.op);
    const bool is_detached = reshape != nullptr && reshape->stops_gradient;
    if (!node.outputs.empty() && !is_detached && is_float(graph.values[node.outputs[0]].dtype)) {
      depends[node.outputs[0]] = std::any_of(node.inputs.begin(), node.inputs.end(),
                                             [&](ValueId id) { return bool(depends[id]); });
    }
  }
  return depends;
}

// For each node, the leaves that it is the first to use: going backward, it completes them.
std::vector<std::vector<int>> leaves_by_first_use(const Graph& graph,
                                                  const std::vector<ValueId>& leaves) {
  std::vector<int> unused_leaf(graph.values.size(), -1);
  for (int leaf = 0; leaf < std::ssize(leaves); ++leaf) {
    unused_leaf[leaves[leaf]] = leaf;
  }
  std::vector<std::vector<int>> first_used(graph.nodes.size());
  for (size_t at = 0; at < graph.nodes.size(); ++at) {
    for (const ValueId id : graph.nodes[at].inputs) {
      if (unused_leaf[id] >= 0) {
        first_used[at].push_back(unused_leaf[id]);
        unused_leaf[id] = -1;
      }
    }
  }
  return first_used;
}

}  // namespace

void differentiate(Graph& graph, ValueId result, ValueId seed, const std::vector<ValueId>& leaves,
                   const GradientSink& sink) {
  const std::vector<bool> depends = values_that_depend_on(graph, leaves);
  const std::vector<std::vector<int>> completed_by = leaves_by_first_use(graph, leaves);
  std::vector<ValueId> gradient(graph.values.size(), no_value);
  gradient[result] = seed;

  for (int at = static_cast<int>(completed_by.size()) - 1; at >= 0; --at) {
    const Node node = graph.nodes[at];  // a copy: the graph grows
    graph.keeps_fp32 = node.keeps_fp32;
    if (!node.outputs.empty() && gradient[node.outputs[0]] != no_value) {
      BackwardBuilder builder(graph, node, gradient[node.outputs[0]]);
      const size_t first_new_node = graph.nodes.size();
      std::vector<ValueId> parts(node.inputs.size(), no_value);
      for (int i = 0; i < std::ssize(parts); ++i) {
        if (depends[node.inputs[i]]) {
          parts[i] = std::visit([&](const auto& op) { return op.vjp(builder, i); }, node.op);
        }
      }
      canonicalize_order(graph, first_new_node, parts);
      // A value with several uses sums their gradients in the graph's order, which is fixed.
      for (size_t i = 0; i < parts.size(); ++i) {
        ValueId& total = gradient[node.inputs[i]];
        if (parts[i] != no_value) {
          total = total == no_value ? parts[i] : builder.add(total, parts[i]);
        }
      }
    }
    for (const int leaf : completed_by[at]) {
      if (gradient[leaves[leaf]] != no_value) {
        sink(leaf, gradient[leaves[leaf]]);
      }
    }
  }
  graph.keeps_fp32 = false;
}

}  // namespace lockstep
