#include "lockstep/graph/graph.hpp"

#include <utility>

#include "graph/shape_rules.hpp"

namespace lockstep {

std::string op_name(const Op& op) {
  const auto name = [](const auto& alternative) { return std::string(alternative.name); };
  const auto* map = std::get_if<Elementwise>(&op);
  if (map == nullptr) {
    return std::visit(name, op);
  }
  return std::visit(name, map->function) + (map->backward ? "_grad" : "");
}

Graph::Graph() = default;
Graph::Graph(const Graph&) = default;
Graph::Graph(Graph&&) noexcept = default;
Graph& Graph::operator=(const Graph&) = default;
Graph& Graph::operator=(Graph&&) noexcept = default;
Graph::~Graph() = default;

ValueId Graph::add_value(Value value) {
  values.push_back(std::move(value));
  return static_cast<ValueId>(values.size()) - 1;
}

ValueId Graph::add_input(Shape shape, DType type) {
  inputs.push_back(add_value({std::move(shape), type}));
  return inputs.back();
}

std::vector<ValueId> Graph::add_node(Op op, std::vector<ValueId> operands, std::string layer) {
  Node node = {std::move(op), std::move(operands), {}, std::move(layer), keeps_fp32};
  for (Value& value : results_of(*this, node)) {
    node.outputs.push_back(add_value(std::move(value)));
  }
  return nodes.emplace_back(std::move(node)).outputs;
}

ValueId Graph::apply(Op op, std::vector<ValueId> operands, std::string layer) {
  return add_node(std::move(op), std::move(operands), std::move(layer)).at(0);
}

double count_flops(const Graph& graph) {
  const auto size = [&](ValueId id) { return static_cast<double>(element_count(graph.shape(id))); };
  // Each element of a convolution's output meets one filter.
  const auto conv = [&](ValueId output, ValueId weights) {
    return size(output) * size(weights) / static_cast<double>(graph.shape(weights)[0]);
  };
  // One of attention's products, without the scores that a causal mask hides.
  const auto attention = [&](const Attention& op, ValueId output, ValueId keys) {
    const int64_t hidden = op.causal ? graph.shape(output)[1] - 1 : 0;
    return size(output) * static_cast<double>(2 * graph.shape(keys)[1] - hidden) / 2;
  };
  double products = 0;
  for (const Node& node : graph.nodes) {
    if (const auto* matmul = std::get_if<MatMul>(&node.op)) {
      const Shape a = graph.shape(node.inputs[0]);
      const int64_t inner = a[a.size() - (matmul->transpose_a ? 2 : 1)];
      products += size(node.outputs[0]) * static_cast<double>(inner);
    } else if (const auto* forward = std::get_if<Attention>(&node.op)) {
      products += 2 * attention(*forward, node.outputs[0], node.inputs[forward->packed ? 0 : 1]);
    } else if (const auto* backward = std::get_if<AttentionGrad>(&node.op)) {
      const Attention& op = backward->attention;
      products += 4 * attention(op, node.inputs[0], node.inputs[op.packed ? 3 : 4]);
    } else if (std::holds_alternative<Conv>(node.op)) {
      products += conv(node.outputs[0], node.inputs[1]);
    } else if (std::holds_alternative<ConvInputGrad>(node.op)) {
      products += conv(node.inputs[0], node.inputs[1]);
    } else if (std::holds_alternative<ConvWeightGrad>(node.op)) {
      products += conv(node.inputs[1], node.outputs[0]);
    }
  }
  return 2 * products;
}

}  // namespace lockstep
