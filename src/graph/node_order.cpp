#include "lockstep/graph/node_order.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <span>
#include <utility>

namespace lockstep {
namespace {

bool is_sink(const Node& node) {
  return node.outputs.empty() || is_one_of<ActivationStats>(node.op);
}

// Nodes are named by their index in `nodes`.
class Dataflow {
 public:
  Dataflow(const Graph& graph, std::span<const Node> nodes)
      : graph_(graph), depths_(nodes.size()), operands_(nodes.size()) {
    for (size_t at = 0; at < nodes.size(); ++at) {
      operands_[at] = producers_of(by_priority(nodes[at].inputs));
      for (const size_t operand : operands_[at]) {
        depths_[at] = std::max(depths_[at], depths_[operand] + 1);
      }
      for (const ValueId id : nodes[at].outputs) {
        producers_[id] = at;
      }
    }
  }

  std::vector<size_t> producers_of(const std::vector<ValueId>& values) const {
    std::vector<size_t> found;
    for (const ValueId id : values) {
      if (producers_.contains(id)) {
        found.push_back(producers_.at(id));
      }
    }
    return found;
  }

  // Each node's place in the post-order of a depth-first search from `roots`. Nodes that they do
  // not depend on share the last place. It has its own stack, because a graph may be very deep.
  std::vector<size_t> places(const std::vector<size_t>& roots) const {
    const size_t unreached = operands_.size();
    std::vector<size_t> place(operands_.size(), unreached);
    std::vector<size_t> stack(roots.rbegin(), roots.rend());
    for (size_t next = 0; !stack.empty();) {
      const size_t at = stack.back();
      const auto waiting = std::ranges::find(operands_[at], unreached,
                                             [&](size_t operand) { return place[operand]; });
      if (waiting != operands_[at].end()) {
        stack.push_back(*waiting);
      } else {
        place[at] = place[at] == unreached ? next++ : place[at];
        stack.pop_back();
      }
    }
    return place;
  }

 private:
  // An operand stays in memory while the others are computed, so the small ones go first. That
  // also puts a bias before its product, as their fusion needs. Then the deep ones go first, so
  // that a running sum does not hold all its terms at once.
  std::vector<ValueId> by_priority(std::vector<ValueId> operands) const {
    std::erase_if(operands, [&](ValueId id) { return !producers_.contains(id); });
    std::ranges::stable_sort(operands, {}, [&](ValueId id) {
      return std::pair(graph_.values[id].size(), -depths_[producers_.at(id)]);
    });
    return operands;
  }

  const Graph& graph_;
  std::map<ValueId, size_t> producers_;
  std::vector<int> depths_;                    // the longest path to the node
  std::vector<std::vector<size_t>> operands_;  // the nodes that it reads, in the search's order
};

}  // namespace

void canonicalize_order(Graph& graph, size_t first, const std::vector<ValueId>& results) {
  const std::span<Node> nodes = std::span(graph.nodes).subspan(first);
  const Dataflow dataflow(graph, nodes);
  std::vector<size_t> roots = dataflow.producers_of(results);
  for (size_t at = 0; at < nodes.size(); ++at) {
    if (is_sink(nodes[at])) {
      roots.push_back(at);
    }
  }
  const std::vector<size_t> places = dataflow.places(roots);

  std::vector<size_t> order(nodes.size());
  std::iota(order.begin(), order.end(), 0);
  const auto are_apart = [&](size_t a, size_t b) {
    return nodes[a].layer != nodes[b].layer || is_sink(nodes[a]) || is_sink(nodes[b]);
  };
  for (auto begin = order.begin(); begin != order.end();) {
    const auto last = std::adjacent_find(begin, order.end(), are_apart);
    const auto end = last == order.end() ? last : last + 1;
    std::stable_sort(begin, end, [&](size_t a, size_t b) { return places[a] < places[b]; });
    begin = end;
  }
  std::vector<Node> sorted;
  sorted.reserve(nodes.size());
  for (const size_t at : order) {
    sorted.push_back(std::move(nodes[at]));
  }
  std::ranges::move(sorted, nodes.begin());
}

}  // namespace lockstep
