// Fuses a bias into the product before it, and the additions to the order-independent sums with the
// ops that compute their terms; see compiler/passes.hpp.

#include <algorithm>

#include "lockstep/compiler/passes.hpp"
#include "lockstep/compiler/rewrite.hpp"

namespace lockstep {
namespace {

// The node that computes a value, seen through reshapes, if only `user` reads the result.
Node* exclusive_producer(const Rewrite& rewrite, ValueId id, const Node& user) {
  Node* producer = rewrite.only_user(id) == &user ? rewrite.producer(id) : nullptr;
  return producer != nullptr && is_one_of<Reshape>(producer->op)
             ? exclusive_producer(rewrite, producer->inputs[0], *producer)
             : producer;
}

// Moves the bias into the MatMul, and turns the Add into a Reshape that changes nothing.
void fuse_bias(const Graph& graph, const Rewrite& rewrite, Node& add, int product_input) {
  const ValueId full = add.inputs[product_input];
  const ValueId bias = add.inputs[1 - product_input];
  Node* product = exclusive_producer(rewrite, full, add);
  if (product == nullptr || !is_one_of<MatMul>(product->op) || product->inputs.size() > 2) {
    return;
  }
  const Value& result = graph.values[add.outputs[0]];
  const int64_t columns = graph.shape(product->outputs[0]).back();
  const bool is_bias = graph.shape(bias) == Shape{columns} && result.shape == graph.shape(full) &&
                       result.shape.back() == columns && graph.values[bias].dtype == DType::f32;
  const bool is_ready = rewrite.producer(bias) == nullptr || rewrite.producer(bias) < product;
  if (is_bias && is_ready && result.dtype == graph.values[full].dtype) {
    product->inputs.push_back(bias);
    add.op = Reshape{result.shape};
    add.inputs = {full};
  }
}

// Where `accepts` returns true, an AddGradient takes over the inputs of its gradient's producer.
void fuse_gradients(Graph& graph,
                    const std::function<bool(const Node& producer, AddGradient&)>& accepts) {
  Rewrite rewrite(graph);
  for (Node& node : graph.nodes) {
    auto* add = std::get_if<AddGradient>(&node.op);
    if (add == nullptr || node.inputs.size() > 1 ||
        graph.values[node.inputs[0]].dtype != DType::f32) {
      continue;
    }
    const Node* producer = exclusive_producer(rewrite, node.inputs[0], node);
    if (producer != nullptr && accepts(*producer, *add)) {
      for (const Node* at = &node; at != producer;) {
        at = rewrite.producer(at->inputs[0]);
        rewrite.remove(at);
      }
      node.inputs = producer->inputs;
    }
  }
  rewrite.finish();
}

// Which outputs of `producer` the inputs of `sum` are, in full and in fp32; empty if one is not.
std::vector<int> outputs_read(const Graph& graph, const Node& producer, const Node& sum) {
  std::vector<int> outputs;
  for (const ValueId id : sum.inputs) {
    const auto found = std::ranges::find(producer.outputs, graph.storage(id));
    if (found == producer.outputs.end() || graph.values[id].dtype != DType::f32 ||
        graph.values[id].size() != graph.values[*found].size()) {
      return {};
    }
    outputs.push_back(static_cast<int>(found - producer.outputs.begin()));
  }
  return outputs;
}

// Only for sums and per-channel outputs, each element of which a kernel finishes in one place.
bool takes_epilogue(const Op& producer, const Epilogue& epilogue) {
  if (is_one_of<AddMoments>(epilogue.op)) {
    return is_one_of<BatchNorm>(producer) && epilogue.outputs == std::vector{1, 2};
  }
  if (const auto* norm = std::get_if<LayerNormGrad>(&producer);
      norm != nullptr && norm->sums_columns && epilogue.outputs == std::vector{3}) {
    return true;
  }
  if (is_one_of<BatchNormGrad, LayerNormGrad>(producer)) {
    return epilogue.outputs == std::vector{1} || epilogue.outputs == std::vector{2};
  }
  return is_one_of<Sum>(producer) && epilogue.outputs == std::vector{0};
}

}  // namespace

void fuse_matmul_bias(Graph& graph) {
  const Rewrite rewrite(graph);
  for (Node& node : graph.nodes) {
    for (int input = 0; input < 2 && function_of<Add>(node.op) != nullptr; ++input) {
      fuse_bias(graph, rewrite, node, input);
    }
  }
}

void fuse_embedding_gradient(Graph& graph) {
  fuse_gradients(graph, [](const Node& producer, AddGradient& add) {
    const auto* gather = std::get_if<GatherGrad>(&producer.op);
    add.rows = gather == nullptr ? 0 : gather->table[0];
    return gather != nullptr;
  });
}

void fuse_matmul_gradient(Graph& graph) {
  fuse_gradients(graph, [&](const Node& producer, AddGradient& /*add*/) {
    const auto* product = std::get_if<MatMul>(&producer.op);
    return product != nullptr && product->transpose_a && !product->transpose_b &&
           producer.inputs.size() == 2 && graph.shape(producer.inputs[0]).size() == 2;
  });
}

void fuse_epilogues(Graph& graph) {
  Rewrite rewrite(graph);
  for (const Node& node : graph.nodes) {
    Node* producer =
        is_one_of<AddGradient, AddMoments>(node.op) ? rewrite.producer(node.inputs[0]) : nullptr;
    if (producer == nullptr) {
      continue;
    }
    const Epilogue epilogue = {node.op, outputs_read(graph, *producer, node)};
    // Two parameters may have the same gradient, but an output has room for one epilogue.
    const bool is_taken =
        std::ranges::count(producer->epilogues, epilogue.outputs, &Epilogue::outputs) > 0;
    if (!is_taken && takes_epilogue(producer->op, epilogue)) {
      producer->epilogues.push_back(epilogue);
      rewrite.remove(&node);
    }
  }
  rewrite.finish();
}

}  // namespace lockstep
