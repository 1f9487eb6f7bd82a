#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "lockstep/graph/graph.hpp"

namespace lockstep {

// The node's function, if it is a Elementwise of that function which broadcasts nothing.
template <class Function>
const Function* plain_map(const Graph& graph, const Node* node) {
  const Elementwise* map = node == nullptr ? nullptr : std::get_if<Elementwise>(&node->op);
  if (map == nullptr) {
    return nullptr;
  }
  const auto is_full = [&](ValueId id) {
    return graph.values[id].shape == graph.values[node->outputs[0]].shape;
  };
  return std::ranges::all_of(node->inputs, is_full) ? std::get_if<Function>(&map->function)
                                                    : nullptr;
}

// One pass of fusion. It answers for the graph as it was at the start; finish() drops the nodes
// that were removed.
class Rewrite {
 public:
  explicit Rewrite(Graph& graph)
      : graph_(graph),
        users_(graph.values.size()),
        makers_(graph.values.size()),
        is_output_(graph.values.size()),
        removed_(graph.nodes.size()) {
    for (Node& node : graph.nodes) {
      for (const ValueId id : node.inputs) {
        users_[id].push_back(&node);
      }
      for (const ValueId id : node.outputs) {
        makers_[id] = &node;
      }
    }
    for (const ValueId id : graph.outputs) {
      is_output_[id] = true;
    }
  }

  // Null for an input, a parameter or a buffer.
  Node* maker(ValueId id) const { return makers_[id]; }

  // The one node that uses the value, if nothing but `except` does too.
  Node* only_user(ValueId id, const Node* except = nullptr) const {
    std::vector<Node*> others = users_[id];
    std::erase(others, except);
    return others.size() == 1 && !is_output_[id] ? others[0] : nullptr;
  }

  bool is_unused(ValueId id) const { return users_[id].empty() && !is_output_[id]; }

  template <class WantedOp>
  Node* user_with(ValueId id) const {
    const auto found = std::ranges::find_if(
        users_[id], [](const Node* user) { return std::holds_alternative<WantedOp>(user->op); });
    return found == users_[id].end() ? nullptr : *found;
  }

  void remove(const Node* node) { removed_[node - graph_.nodes.data()] = true; }

  void finish() {
    std::vector<Node> kept;
    for (size_t at = 0; at < removed_.size(); ++at) {
      if (!removed_[at]) {
        kept.push_back(std::move(graph_.nodes[at]));
      }
    }
    graph_.nodes = std::move(kept);
  }

 private:
  Graph& graph_;
  std::vector<std::vector<Node*>> users_;
  std::vector<Node*> makers_;
  std::vector<bool> is_output_;
  std::vector<bool> removed_;
};

}  // namespace lockstep
