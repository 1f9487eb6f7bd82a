#include "backend/cuda/fuse_products.hpp"

#include <array>
#include <map>
#include <set>
#include <utility>

#include "lockstep/compiler/rewrite.hpp"

namespace lockstep::cuda {
namespace {

using Fused = MatMul::Fused;

// A value before any reshapes.
struct Unreshaped {
  ValueId id;
  bool has_one_user;  // at every step on the way
};

Unreshaped before_reshapes(const Rewrite& rewrite, ValueId id) {
  Unreshaped source = {id, true};
  while (true) {
    source.has_one_user = source.has_one_user && rewrite.only_user(source.id) != nullptr;
    const Node* producer = rewrite.producer(source.id);
    if (producer == nullptr || !is_one_of<Reshape>(producer->op)) {
      return source;
    }
    source.id = producer->inputs[0];
  }
}

// Whether the node multiplies two 16-bit matrices of one dtype, with at most a bias fused so far.
bool takes_matmul_epilogue(const Graph& graph, const Node* node) {
  const auto* op = node == nullptr ? nullptr : std::get_if<MatMul>(&node->op);
  if (op == nullptr || op->fused != Fused::nothing) {
    return false;
  }
  const Value& a = graph.values[node->inputs[0]];
  return a.shape.size() == 2 && is_half(a.dtype) && graph.values[node->inputs[1]].dtype == a.dtype;
}

// The product whose result is the first input of this tanh GELU or its gradient, if all their
// operands have one dtype. Otherwise null.
Node* product_before_gelu(const Graph& graph, const Rewrite& rewrite, const Node& node,
                          bool backward) {
  if (function_of<TanhGelu>(node.op) == nullptr ||
      std::get<Elementwise>(node.op).backward != backward) {
    return nullptr;
  }
  Node* product = rewrite.producer(before_reshapes(rewrite, node.inputs[0]).id);
  if (!takes_matmul_epilogue(graph, product)) {
    return nullptr;
  }
  const Value& y = graph.values[node.outputs[0]];
  bool fits = y.dtype == graph.values[product->inputs[0]].dtype;
  for (const ValueId id : node.inputs) {
    fits = fits && graph.values[id].dtype == y.dtype && graph.values[id].shape == y.shape;
  }
  return fits ? product : nullptr;
}

bool is_ready_before(const Rewrite& rewrite, ValueId id, const Node* node) {
  return rewrite.producer(id) == nullptr || rewrite.producer(id) < node;
}

// A fused node stays as a Reshape, so that its readers need no change.
void replace_by_reshape(const Graph& graph, Node& node, ValueId input) {
  node.op = Reshape{graph.shape(node.outputs[0])};
  node.inputs = {input};
}

// Whether the node is a^T b in fp32, with rows that are whole 16-byte vectors. Other rows get slow
// kernels, where one more pass over the gradient matters little.
bool is_aligned_weight_gradient(const Graph& graph, const Node& node) {
  if (!takes_matmul_epilogue(graph, &node)) {
    return false;
  }
  const auto& op = std::get<MatMul>(node.op);
  const Value& y = graph.values[node.outputs[0]];
  return op.transpose_a && !op.transpose_b && node.inputs.size() == 2 && y.dtype == DType::f32 &&
         y.shape[0] % 8 == 0 && y.shape[1] % 8 == 0;
}

struct SummedFactor {
  const Node* product;
  int input;
};

bool sums_columns(const Graph& graph, const Node& sum, ValueId factor) {
  const Shape shape = graph.shape(factor);
  return std::get<Sum>(sum.op).extents(graph.shape(sum.inputs[0])) ==
         std::array<int64_t, 3>{1, shape[0], shape[1]};
}

// For each Sum down the columns of a factor, the later product that can run in the Sum's place.
std::map<const Node*, SummedFactor> find_bias_gradients(const Graph& graph,
                                                        const Rewrite& rewrite) {
  std::map<ValueId, const Node*> sums;  // those without a product so far, by their input
  std::map<const Node*, SummedFactor> found;
  for (const Node& node : graph.nodes) {
    if (is_one_of<Sum>(node.op) && graph.values[node.outputs[0]].dtype == DType::f32) {
      sums[before_reshapes(rewrite, node.inputs[0]).id] = &node;
    }
    for (int input = 0; input < 2 && is_aligned_weight_gradient(graph, node); ++input) {
      const auto entry = sums.find(before_reshapes(rewrite, node.inputs[input]).id);
      if (entry == sums.end()) {
        continue;
      }
      const Node* sum = entry->second;
      if (sums_columns(graph, *sum, node.inputs[input]) &&
          is_ready_before(rewrite, node.inputs[1 - input], sum)) {
        found[sum] = {&node, input};
        sums.erase(entry);
        break;
      }
    }
  }
  return found;
}

// PyTorch sums a bias's gradient after the product, which can then stay where it is.
void fuse_later_bias_gradients(Graph& graph) {
  const Rewrite rewrite(graph);
  std::map<ValueId, std::pair<Node*, int>> factors;  // the last product that reads each, and where
  std::vector<std::pair<Node*, Node*>> found;        // sums and their products
  for (Node& node : graph.nodes) {
    for (int input = 0; input < 2 && is_aligned_weight_gradient(graph, node); ++input) {
      factors[before_reshapes(rewrite, node.inputs[input]).id] = {&node, input};
    }
    if (!is_one_of<Sum>(node.op) || graph.values[node.outputs[0]].dtype != DType::f32) {
      continue;
    }
    const auto entry = factors.find(before_reshapes(rewrite, node.inputs[0]).id);
    if (entry == factors.end()) {
      continue;
    }
    const auto [product, input] = entry->second;
    Fused& fused = std::get<MatMul>(product->op).fused;
    if (fused == Fused::nothing && sums_columns(graph, node, product->inputs[input])) {
      fused = input == 0 ? Fused::sums_of_a : Fused::sums_of_b;
      found.emplace_back(&node, product);
    }
  }
  for (const auto& [sum, product] : found) {
    product->outputs.push_back(graph.add_value({{{graph.values[sum->outputs[0]].size()}}}));
    replace_by_reshape(graph, *sum, product->outputs[1]);
  }
}

}  // namespace

void cast_matmul_biases(Graph& graph) {
  for (Node& node : std::exchange(graph.nodes, {})) {
    if (is_one_of<MatMul>(node.op) && node.inputs.size() > 2) {
      if (const DType dtype = graph.values[node.outputs[0]].dtype; is_half(dtype)) {
        node.inputs[2] = graph.apply(Elementwise{Cast{dtype}}, {node.inputs[2]}, node.layer);
      }
    }
    graph.nodes.push_back(std::move(node));
  }
}

void fuse_matmul_gelu(Graph& graph) {
  struct Match {
    Node* product;
    Node* gelu;
    bool keeps_input;  // for the backward pass, an ActivationStats or any other reader
  };
  // All are found first, because Rewrite cannot answer for the values that are added below.
  const Rewrite rewrite(graph);
  std::vector<Match> matches;
  for (Node& node : graph.nodes) {
    if (Node* product = product_before_gelu(graph, rewrite, node, false)) {
      const bool keeps_input = !before_reshapes(rewrite, node.inputs[0]).has_one_user;
      std::get<MatMul>(product->op).fused = keeps_input ? Fused::gelu_and_input : Fused::gelu;
      matches.push_back({product, &node, keeps_input});
    }
  }
  for (const auto& [product, gelu, keeps_input] : matches) {
    std::vector<ValueId>& outputs = product->outputs;
    if (keeps_input) {
      outputs.insert(outputs.begin(), graph.add_value(graph.values[outputs[0]]));
    }
    replace_by_reshape(graph, *gelu, outputs[0]);
  }
}

void fuse_matmul_gelu_gradient(Graph& graph) {
  const Rewrite rewrite(graph);
  for (Node& node : graph.nodes) {
    Node* product = product_before_gelu(graph, rewrite, node, true);
    if (product != nullptr && product->inputs.size() == 2 &&
        before_reshapes(rewrite, node.inputs[0]).has_one_user &&
        is_ready_before(rewrite, node.inputs[1], product)) {
      std::get<MatMul>(product->op).fused = Fused::gelu_gradient;
      product->inputs.push_back(node.inputs[1]);
      replace_by_reshape(graph, node, node.inputs[0]);
    }
  }
}

void fuse_matmul_bias_gradient(Graph& graph) {
  const std::map<const Node*, SummedFactor> found = find_bias_gradients(graph, Rewrite(graph));
  std::set<const Node*> moved;
  for (Node& node : std::exchange(graph.nodes, {})) {
    if (const auto match = found.find(&node); match != found.end()) {
      const auto [original, input] = match->second;
      moved.insert(original);
      Node product = *original;
      std::get<MatMul>(product.op).fused = input == 0 ? Fused::sums_of_a : Fused::sums_of_b;
      // The factor itself may be a Reshape that comes after the Sum.
      const Reshape as_factor = {graph.shape(product.inputs[input])};
      product.inputs[input] = graph.apply(as_factor, {node.inputs[0]}, node.layer);
      product.outputs.push_back(graph.add_value({{{as_factor.shape[1]}}}));
      replace_by_reshape(graph, node, product.outputs[1]);
      graph.nodes.push_back(std::move(product));
    }
    if (!moved.contains(&node)) {
      graph.nodes.push_back(std::move(node));
    }
  }
  fuse_later_bias_gradients(graph);
}

}  // namespace lockstep::cuda
