#include "lockstep/compiler/passes.hpp"
#include "lockstep/compiler/rewrite.hpp"

namespace lockstep {

void fuse_lookup_copy(Graph& graph) {
  Rewrite rewrite(graph);
  for (Node& node : graph.nodes) {
    const Node* copy = is_one_of<Lookup>(node.op) ? rewrite.only_user(node.outputs[0]) : nullptr;
    if (copy == nullptr || function_of<Copy>(copy->op) == nullptr ||
        copy->inputs[0] != node.outputs[0]) {
      continue;
    }
    const Value& values = graph.values[node.outputs[0]];
    const Value& copied = graph.values[copy->outputs[0]];
    if (copied.shape == values.shape && copied.dtype == values.dtype) {
      node.outputs[0] = copy->outputs[0];
      rewrite.remove(copy);
    }
  }
  rewrite.finish();
}

}  // namespace lockstep
