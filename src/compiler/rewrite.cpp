#include "lockstep/compiler/rewrite.hpp"

#include <utility>

namespace lockstep {

Rewrite::Rewrite(Graph& graph)
    : graph_(graph),
      users_(graph.values.size()),
      producers_(graph.values.size()),
      is_output_(graph.values.size()),
      removed_(graph.nodes.size()) {
  for (Node& node : graph.nodes) {
    for (const ValueId id : node.inputs) {
      users_[graph.storage(id)].push_back(&node);
    }
    for (const ValueId id : node.outputs) {
      producers_[id] = &node;
    }
  }
  for (const ValueId id : graph.outputs) {
    is_output_[graph.storage(id)] = true;
  }
}

Node* Rewrite::only_user(ValueId id, const Node* except) const {
  std::vector<Node*> others = users(id);
  std::erase(others, except);
  return others.size() == 1 && !is_output_[graph_.storage(id)] ? others[0] : nullptr;
}

void Rewrite::finish() {
  std::vector<Node> kept;
  for (size_t at = 0; at < removed_.size(); ++at) {
    if (!removed_[at]) {
      kept.push_back(std::move(graph_.nodes[at]));
    }
  }
  graph_.nodes = std::move(kept);
}

}  // namespace lockstep
