// The nodes before the peak of memory count as the forward pass, and are cut into segments. What a
// segment hands to a later one is kept. Its other values are dropped, and a node after the peak
// that reads one gets it from a copy of its producer. Several numbers of segments are tried.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "lockstep/compiler/passes.hpp"
#include "lockstep/compiler/schedule.hpp"

namespace lockstep {
namespace {

// For each node, the bytes that are alive while it runs.
std::vector<int64_t> live_bytes(const std::vector<ArenaBlock>& blocks, size_t nodes) {
  std::vector<int64_t> bytes(nodes + 2);
  for (const ArenaBlock& block : blocks) {
    bytes[std::max(block.first_node, 0)] += block.bytes;
    bytes[block.last_node + 1] -= block.bytes;
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  bytes.resize(nodes);
  return bytes;
}

int64_t peak_bytes(const Graph& graph) {
  return std::ranges::max(live_bytes(find_lifetimes(graph), graph.nodes.size()));
}

class ForwardPass {
 public:
  explicit ForwardPass(const Graph& graph) : lives_(find_lifetimes(graph)), forward_lives_(lives_) {
    const std::vector<int64_t> live = live_bytes(lives_, graph.nodes.size());
    end_ = static_cast<int>(std::ranges::max_element(live) - live.begin());
    saved_before_.resize(end_ + 1);
    for (ArenaBlock& life : forward_lives_) {
      if (life.first_node >= 0 && life.first_node < end_ && life.last_node >= end_) {
        saved_before_[life.first_node + 1] += life.bytes;
      }
      life.last_node = life.first_node;
    }
    std::partial_sum(saved_before_.begin(), saved_before_.end(), saved_before_.begin());
    for (int at = 0; at < end_; ++at) {
      for (const ValueId id : graph.nodes[at].inputs) {
        forward_lives_[graph.storage(id)].last_node = at;
      }
    }
    std::vector<ArenaBlock> handed_on = forward_lives_;
    for (ArenaBlock& life : handed_on) {
      ++life.first_node;
    }
    crossing_ = live_bytes(handed_on, graph.nodes.size());
  }

  int end() const { return end_; }

  // By ValueId. The nodes after the last segment drop nothing: the backward pass begins with them.
  std::vector<bool> dropped_values(int segments, const Graph& graph) const {
    const std::vector<int> ends = segment_ends(segments);
    std::vector<bool> is_dropped(lives_.size());
    for (size_t id = 0; id < lives_.size(); ++id) {
      const ArenaBlock& life = forward_lives_[id];
      const auto next = std::ranges::upper_bound(ends, life.first_node);
      is_dropped[id] =
          life.bytes > 0 && life.first_node >= 0 && next != ends.end() && life.last_node < *next;
    }
    for (const ValueId id : graph.outputs) {
      is_dropped[graph.storage(id)] = false;
    }
    return is_dropped;
  }

 private:
  // The node after each segment. Segments save about equally many bytes, and each ends where the
  // fewest cross.
  std::vector<int> segment_ends(int segments) const {
    const double share = static_cast<double>(saved_before_.back()) / segments;
    std::vector<int> ends;
    for (int segment = 1; segment <= segments; ++segment) {
      const auto cost = [&](int at) {
        return std::pair(crossing_[at],
                         std::abs(static_cast<double>(saved_before_[at]) - segment * share));
      };
      const auto node_at = [&](double bytes) {
        const auto found = std::ranges::lower_bound(saved_before_, static_cast<int64_t>(bytes));
        return static_cast<int>(found - saved_before_.begin());
      };
      int best = node_at((segment - 0.5) * share);
      const int end = std::min(node_at((segment + 0.5) * share), end_);
      for (int at = best + 1; at < end; ++at) {
        best = cost(at) < cost(best) ? at : best;
      }
      ends.push_back(std::min(best, end_));
    }
    return ends;
  }

  std::vector<ArenaBlock> lives_;
  std::vector<ArenaBlock> forward_lives_;  // as if no later node read them
  int end_;
  std::vector<int64_t> saved_before_;  // by node: what earlier ones leave to the backward pass
  std::vector<int64_t> crossing_;      // by node: what earlier ones leave to it and those after it
};

class Recomputation {
 public:
  Recomputation(const Graph& graph, int forward_end, std::vector<bool> is_dropped)
      : graph_(graph),
        result_(graph),
        is_dropped_(std::move(is_dropped)),
        producers_(graph.values.size()),
        copies_(graph.values.size(), no_value) {
    for (int at = 0; at < forward_end; ++at) {
      for (const ValueId id : graph.nodes[at].outputs) {
        producers_[id] = at;
      }
    }
    result_.nodes.resize(forward_end);
    for (const Node& node : std::span(graph.nodes).subspan(forward_end)) {
      for (const int at : nodes_to_repeat_for(node)) {
        repeat(graph.nodes[at]);
      }
      result_.nodes.push_back(reading_copies(node));
    }
  }

  Graph& result() { return result_; }

 private:
  // In their order.
  std::vector<int> nodes_to_repeat_for(const Node& reader) {
    std::vector<int> found;
    for (std::vector<const Node*> open = {&reader}; !open.empty();) {
      const Node* node = open.back();
      open.pop_back();
      for (const ValueId input : node->inputs) {
        if (const ValueId id = graph_.storage(input); is_dropped_[id] && copies_[id] == no_value) {
          found.push_back(producers_[id]);
          open.push_back(&graph_.nodes[producers_[id]]);
          for (const ValueId output : open.back()->outputs) {
            copies_[output] = result_.add_value(graph_.values[output]);
          }
        }
      }
    }
    std::ranges::sort(found);
    return found;
  }

  // The first run has added to the sums. An op that does only that has no output to repeat it for.
  void repeat(const Node& original) {
    Node node = reading_copies(original);
    node.epilogues.clear();
    for (ValueId& id : node.outputs) {
      id = copies_[id];
    }
    result_.nodes.push_back(std::move(node));
  }

  Node reading_copies(Node node) {
    for (ValueId& id : node.inputs) {
      const ValueId storage = graph_.storage(id);
      if (!is_dropped_[storage]) {
        continue;
      }
      if (copies_[id] == no_value) {
        Value view = graph_.values[id];
        view.base = copies_[storage];
        copies_[id] = result_.add_value(std::move(view));
      }
      id = copies_[id];
    }
    return node;
  }

  const Graph& graph_;
  Graph result_;
  std::vector<bool> is_dropped_;  // these three by ValueId
  std::vector<int> producers_;
  std::vector<ValueId> copies_;
};

bool adds_to_gradient(const Node& node) {
  return is_one_of<AddGradient>(node.op) ||
         std::ranges::any_of(node.epilogues, [](const Epilogue& epilogue) {
           return is_one_of<AddGradient>(epilogue.op);
         });
}

}  // namespace

void recompute_activations(Graph& graph) {
  if (std::ranges::none_of(graph.nodes, adds_to_gradient)) {
    return;
  }
  const Graph original = graph;
  const ForwardPass forward(original);
  int64_t least = peak_bytes(original);
  for (const int segments : {2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64}) {
    Recomputation trial(original, forward.end(), forward.dropped_values(segments, original));
    if (const int64_t peak = peak_bytes(trial.result()); peak < least) {
      least = peak;
      graph = std::move(trial.result());
    }
  }
}

}  // namespace lockstep
