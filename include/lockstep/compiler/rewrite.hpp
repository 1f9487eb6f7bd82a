#pragma once

#include <vector>

#include "lockstep/graph/graph.hpp"

namespace lockstep {

// The dataflow of a graph, for one pass that fuses nodes. It answers for the graph as it was when
// the pass began, and for a view as for its base. finish() drops the nodes that were removed.
class Rewrite {
 public:
  explicit Rewrite(Graph& graph);

  // Null for an input, a parameter or a buffer.
  Node* producer(ValueId id) const { return producers_[graph_.storage(id)]; }
  // A node appears once for each input that reads the value.
  const std::vector<Node*>& users(ValueId id) const { return users_[graph_.storage(id)]; }
  // The one node that reads the value, not counting `except`. Null for an output of the graph.
  Node* only_user(ValueId id, const Node* except = nullptr) const;
  bool is_unused(ValueId id) const { return users(id).empty() && !is_output_[graph_.storage(id)]; }

  void remove(const Node* node) { removed_[node - graph_.nodes.data()] = true; }
  void finish();

 private:
  Graph& graph_;
  std::vector<std::vector<Node*>> users_;
  std::vector<Node*> producers_;
  std::vector<bool> is_output_;
  std::vector<bool> removed_;
};

}  // namespace lockstep
