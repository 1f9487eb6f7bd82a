#include "lockstep/graph/graph.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "lockstep/core/error.hpp"

namespace lockstep {

std::string op_name(const Op& op) {
  if (const auto* elementwise = std::get_if<Elementwise>(&op)) {
    return std::string(elementwise->info().name) + (elementwise->backward ? "_grad" : "");
  }
  return std::visit([](const auto& own) { return own.name; }, op);
}

OpFacts facts_of(const Op& op, std::vector<TensorType> inputs, std::string_view layer) {
  Inputs in = {std::move(inputs), op_name(op), layer};
  OpFacts facts = std::visit([&](const auto& own) { return own.facts(in); }, op);
  for (int i = 0; i < in.count(); ++i) {
    in.require(is_float(in.types[i].dtype) || in.may_be_integer[i], "floats");
  }
  for (const TensorType& output : facts.outputs) {
    in.require(std::ranges::all_of(output.shape, [](int64_t extent) { return extent > 0; }),
               "to give at least one element");
  }
  return facts;
}

Graph::Graph() = default;
Graph::Graph(const Graph&) = default;
Graph::Graph(Graph&&) noexcept = default;
Graph& Graph::operator=(const Graph&) = default;
Graph& Graph::operator=(Graph&&) noexcept = default;
Graph::~Graph() = default;

ValueId Graph::add_value(Value value) {
  using enum DType;
  if (constexpr std::array known = {boolean, u8, i32, i64, f16, bf16, f32};
      std::ranges::count(known, value.dtype) == 0) {
    refuse("no kernel computes in {}; use bool, uint8, int32, int64 or float32",
           dtype_name(value.dtype));
  }
  values.push_back(std::move(value));
  return static_cast<ValueId>(values.size()) - 1;
}

ValueId Graph::add_input(Shape shape, DType dtype) {
  inputs.push_back(add_value({{std::move(shape), dtype}}));
  return inputs.back();
}

ValueId Graph::add_weights(Shape shape, Region region, int64_t first_float) {
  return add_value({{std::move(shape)}, region, first_float * byte_size(DType::f32)});
}

std::vector<ValueId> Graph::add_node(Op op, std::vector<ValueId> operands, std::string layer) {
  Node node = {std::move(op), std::move(operands), {}, std::move(layer), keeps_fp32};
  for (TensorType& type : facts(node).outputs) {
    node.outputs.push_back(add_value({std::move(type)}));
  }
  return nodes.emplace_back(std::move(node)).outputs;
}

ValueId Graph::apply(Op op, std::vector<ValueId> operands, std::string layer) {
  return add_node(std::move(op), std::move(operands), std::move(layer)).at(0);
}

OpFacts Graph::facts(const Node& node) const {
  std::vector<TensorType> types(node.inputs.size());
  std::ranges::transform(node.inputs, types.begin(), [&](ValueId id) { return values.at(id); });
  return facts_of(node.op, std::move(types), node.layer);
}

void remove_dead_nodes(Graph& graph, const std::vector<ValueId>& results) {
  std::vector<bool> is_used(graph.values.size());
  for (const ValueId id : results) {
    is_used[id] = true;
  }
  std::vector<Node> kept;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (node->outputs.empty() ||
        std::ranges::any_of(node->outputs, [&](ValueId id) { return bool(is_used[id]); })) {
      for (const ValueId id : node->inputs) {
        is_used[id] = true;
      }
      kept.push_back(std::move(*node));
    }
  }
  std::ranges::reverse(kept);
  graph.nodes = std::move(kept);
}

double count_flops(const Graph& graph) {
  double flops = 0;
  for (const Node& node : graph.nodes) {
    flops += graph.facts(node).flops;
  }
  return flops;
}

}  // namespace lockstep
