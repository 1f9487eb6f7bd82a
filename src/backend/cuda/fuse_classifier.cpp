#include "backend/cuda/fuse_classifier.hpp"

#include "backend/cuda/padding.hpp"
#include "lockstep/compiler/rewrite.hpp"

namespace lockstep::cuda {
namespace {

bool is_loss_seed(const Rewrite& rewrite, ValueId id) {
  const Node* producer = rewrite.producer(id);
  if (producer != nullptr && is_one_of<View, Reshape>(producer->op)) {
    return is_loss_seed(rewrite, producer->inputs[0]);
  }
  return producer != nullptr && is_one_of<LossSeed>(producer->op);
}

// The node that computes an fp32 value, if only `user` reads the value.
const Node* private_producer(const Graph& graph, const Rewrite& rewrite, ValueId id,
                             const Node& user) {
  const bool is_private = graph.values[id].dtype == DType::f32 && rewrite.only_user(id) == &user;
  return is_private ? rewrite.producer(id) : nullptr;
}

// The input of an Add that is a GatherGrad's result, if both inputs have the sum's shape; else -1.
int lookup_input(const Graph& graph, const Rewrite& rewrite, const Node* add) {
  if (add == nullptr || function_of<Add>(add->op) == nullptr) {
    return -1;
  }
  const Shape table = graph.shape(add->outputs[0]);
  if (graph.shape(add->inputs[0]) != table || graph.shape(add->inputs[1]) != table) {
    return -1;
  }
  for (const int input : {1, 0}) {
    const Node* term = private_producer(graph, rewrite, add->inputs[input], *add);
    if (term != nullptr && is_one_of<GatherGrad>(term->op)) {
      return input;
    }
  }
  return -1;
}

}  // namespace

void fuse_classifier(Graph& graph) {
  Rewrite rewrite(graph);
  for (const Node& node : graph.nodes) {
    if (!is_one_of<CrossEntropyGrad>(node.op) || !is_loss_seed(rewrite, node.inputs[0])) {
      continue;
    }
    Node* loss = rewrite.producer(node.inputs[3]);
    auto* op = loss == nullptr ? nullptr : std::get_if<CrossEntropy>(&loss->op);
    if (op != nullptr && !op->gives_gradient && loss->inputs[0] == node.inputs[1] &&
        graph.values[node.outputs[0]].dtype == graph.values[node.inputs[1]].dtype) {
      op->gives_gradient = true;
      loss->outputs.push_back(node.outputs[0]);
      rewrite.remove(&node);
    }
  }
  rewrite.finish();
  remove_unused_views(graph);
}

void fuse_tied_embedding_gradient(Graph& graph) {
  Rewrite rewrite(graph);
  for (Node& node : graph.nodes) {
    auto* op = std::get_if<AddGradient>(&node.op);
    if (op == nullptr || node.inputs.size() > 1) {
      continue;
    }
    // From the last Add to the first, so each lookup goes in front.
    const Node* user = &node;
    for (int lookups = 0; lookups < max_fused_lookups; ++lookups) {
      const Node* add = private_producer(graph, rewrite, node.inputs.back(), *user);
      const int input = lookup_input(graph, rewrite, add);
      if (input < 0) {
        break;
      }
      const Node* lookup = rewrite.producer(add->inputs[input]);
      op->rows = graph.shape(lookup->outputs[0])[0];
      node.inputs.back() = add->inputs[1 - input];
      node.inputs.insert(node.inputs.begin(), lookup->inputs.begin(), lookup->inputs.end());
      rewrite.remove(add);
      rewrite.remove(lookup);
      user = add;
    }
  }
  rewrite.finish();
}

}  // namespace lockstep::cuda
