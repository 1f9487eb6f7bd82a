// Folds a bias into the product before it, and the making of a parameter's gradient into its
// addition to the accumulator, so that the gradient need not be stored.

#include "compiler/passes.hpp"
#include "compiler/rewrite.hpp"

namespace lockstep {
namespace {

// The node that computes a value, seen through reshapes, if `user` alone reads the result.
Node* private_maker(const Rewrite& rewrite, ValueId id, const Node& user) {
  Node* maker = rewrite.only_user(id) == &user ? rewrite.maker(id) : nullptr;
  return maker != nullptr && is_one_of<Reshape>(maker->op)
             ? private_maker(rewrite, maker->inputs[0], *maker)
             : maker;
}

// The sum becomes a reshape that changes nothing.
void fold_bias(const Graph& graph, const Rewrite& rewrite, Node& sum, int product_input) {
  const ValueId full = sum.inputs[product_input];
  const ValueId bias = sum.inputs[1 - product_input];
  Node* product = private_maker(rewrite, full, sum);
  if (product == nullptr || !is_one_of<MatMul>(product->op) || product->inputs.size() > 2) {
    return;
  }
  const Value& result = graph.values[sum.outputs[0]];
  const int64_t columns = graph.shape(product->outputs[0]).back();
  const bool is_bias = graph.shape(bias) == Shape{columns} && result.shape == graph.shape(full) &&
                       result.shape.back() == columns && graph.values[bias].format == DType::f32;
  const bool is_ready = rewrite.maker(bias) == nullptr || rewrite.maker(bias) < product;
  if (is_bias && is_ready && result.format == graph.values[full].format) {
    product->inputs.push_back(bias);
    sum.op = Reshape{result.shape};
    sum.inputs = {full};
  }
}

void fold_gradient(const Graph& graph, const Abilities& abilities, Rewrite& rewrite, Node& node) {
  const Node* maker = private_maker(rewrite, node.inputs[0], node);
  if (maker == nullptr || graph.values[node.inputs[0]].format != DType::f32) {
    return;
  }
  const auto* gather = std::get_if<GatherGrad>(&maker->op);
  const auto* product = std::get_if<MatMul>(&maker->op);
  if (gather != nullptr && abilities.gradient_rows) {
    std::get<AddGradient>(node.op).rows = gather->table[0];
  } else if (product == nullptr || !abilities.gradient_product || !product->transpose_a ||
             product->transpose_b || maker->inputs.size() > 2 ||
             graph.shape(maker->inputs[0]).size() > 2) {
    return;
  }
  for (const Node* at = &node; at != maker;) {
    at = rewrite.maker(at->inputs[0]);
    rewrite.remove(at);
  }
  node.inputs = maker->inputs;
}

}  // namespace

void fuse_products(Graph& graph, const Abilities& abilities) {
  Rewrite rewrite(graph);
  for (Node& node : graph.nodes) {
    for (const int input : {0, 1}) {
      const auto* map = std::get_if<Elementwise>(&node.op);
      if (abilities.matmul_bias && map != nullptr && std::holds_alternative<Add>(map->function)) {
        fold_bias(graph, rewrite, node, input);
      }
    }
    if (is_one_of<AddGradient>(node.op)) {
      fold_gradient(graph, abilities, rewrite, node);
    }
  }
  rewrite.finish();
}

}  // namespace lockstep
