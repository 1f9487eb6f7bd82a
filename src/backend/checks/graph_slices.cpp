#include "backend/checks/graph_slices.hpp"

#include <algorithm>
#include <map>
#include <set>

namespace lockstep {
namespace {

class GraphSlicer {
 public:
  GraphSlicer(const Graph& graph, const Schedule& schedule)
      : graph_(graph), known_(graph.inputs.begin(), graph.inputs.end()) {
    for (size_t at = 0; at < graph.nodes.size(); ++at) {
      const Node& node = graph.nodes[at];
      if (const auto* add = std::get_if<AddGradient>(&node.op)) {
        gradients_[add->parameter].push_back(node.inputs[0]);
      }
      for (const ValueId id : node.outputs) {
        producers_[id] = at;
        note_storage(node, id, schedule.values[id]);
      }
    }
    for (const Instruction& instruction : schedule.instructions) {
      for (const int parameter : accumulated_parameters(instruction)) {
        ++additions_left_[parameter];
      }
    }
  }

  GraphSlice next(const Instruction& instruction) {
    GraphSlice slice;
    for (const Operand& output : instruction.outputs) {
      if (const auto held = held_values_.find(output.base); held != held_values_.end()) {
        slice.results.push_back(held->second);
      }
    }
    for (const int parameter : accumulated_parameters(instruction)) {
      if (--additions_left_[parameter] == 0) {
        slice.parameters.push_back(parameter);
      }
    }
    fill_graph(slice);
    known_.insert(slice.results.begin(), slice.results.end());
    return slice;
  }

 private:
  // Where several values share a storage, it holds the last that is more than a view of the others:
  // a product with a fused bias holds the sum. Each back end defines attention's normaliser itself.
  void note_storage(const Node& node, ValueId id, const Operand& placed) {
    const Shape shape = graph_.shape(id);
    const bool is_normaliser = is_one_of<Attention>(node.op) && id != node.outputs[0];
    const bool is_view = is_one_of<Reshape, View>(node.op);
    if (!is_normaliser && std::ranges::equal(shape, placed.shape, std::less_equal()) &&
        !(is_view && held_values_.contains(placed.base))) {
      held_values_[placed.base] = id;
    }
  }

  // The nodes between these values and the nearest known ones, in the graph's order.
  std::set<size_t> nodes_for(std::vector<ValueId> wanted) const {
    std::set<size_t> nodes;
    while (!wanted.empty()) {
      const ValueId id = wanted.back();
      wanted.pop_back();
      const auto producer = producers_.find(id);
      if (!known_.contains(id) && producer != producers_.end() &&
          nodes.insert(producer->second).second) {
        const std::vector<ValueId>& inputs = graph_.nodes[producer->second].inputs;
        wanted.insert(wanted.end(), inputs.begin(), inputs.end());
      }
    }
    return nodes;
  }

  void fill_graph(GraphSlice& slice) const {
    Graph& part = slice.graph;
    part.autocast_dtype = graph_.autocast_dtype;
    std::map<ValueId, ValueId> own_ids;
    const auto own = [&](ValueId id) {
      if (!own_ids.contains(id)) {
        own_ids[id] = part.add_value(graph_.values[id]);
        if (known_.contains(id)) {
          part.inputs.push_back(own_ids[id]);
          slice.sources.push_back(id);
        }
      }
      return own_ids[id];
    };
    std::vector<ValueId> wanted = slice.results;
    for (const int parameter : slice.parameters) {
      const std::vector<ValueId>& terms = gradients_.at(parameter);
      wanted.insert(wanted.end(), terms.begin(), terms.end());
    }
    for (const size_t at : nodes_for(wanted)) {
      Node node = graph_.nodes[at];
      std::ranges::transform(node.inputs, node.inputs.begin(), own);
      // A node may be needed for one output while the device's result stands for another.
      for (ValueId& id : node.outputs) {
        id = known_.contains(id) ? part.add_value(graph_.values[id]) : own(id);
      }
      part.nodes.push_back(std::move(node));
    }
    for (const ValueId id : slice.results) {
      part.outputs.push_back(own(id));
    }
    for (const int parameter : slice.parameters) {
      ValueId sum = no_value;
      for (const ValueId term : gradients_.at(parameter)) {
        sum = sum == no_value ? own(term) : part.apply(Elementwise{Add{}}, {sum, own(term)}, "sum");
      }
      part.outputs.push_back(sum);
    }
  }

  const Graph& graph_;
  std::map<ValueId, size_t> producers_;
  std::map<ValueId, ValueId> held_values_;         // by storage
  std::map<int, std::vector<ValueId>> gradients_;  // by parameter
  std::map<int, int> additions_left_;              // by parameter
  std::set<ValueId> known_;                        // the inputs, and the results so far
};

}  // namespace

std::vector<GraphSlice> slice_graph(const Graph& graph, const Schedule& schedule) {
  GraphSlicer slicer(graph, schedule);
  std::vector<GraphSlice> slices;
  slices.reserve(schedule.instructions.size());
  for (const Instruction& instruction : schedule.instructions) {
    slices.push_back(slicer.next(instruction));
  }
  return slices;
}

std::vector<float> read_value(const Graph& graph, const Schedule& schedule, ValueId id,
                              const std::function<std::vector<float>(const Operand&)>& read) {
  const Operand& placed = schedule.values[id];
  std::vector<float> stored = read(schedule.values[placed.base]);
  const Shape shape = graph.shape(id);
  if (placed.is_dense(MemoryFormat::row_major) && element_count(shape) == std::ssize(stored)) {
    return stored;
  }
  std::vector<float> values(element_count(shape));
  const int64_t columns = shape.empty() ? 1 : shape.back();
  const int64_t step = shape.empty() ? 1 : placed.strides.back();
  for (int64_t row = 0; row < std::ssize(values); row += columns) {
    const int64_t first = placed.first + strided_index(shape, placed.strides, row);
    for (int64_t column = 0; column < columns; ++column) {
      values[row + column] = stored[first + column * step];
    }
  }
  return values;
}

}  // namespace lockstep
