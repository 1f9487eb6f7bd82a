#include "import/onnx/scores.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep::importing {
namespace {

bool op_is(const OnnxNode& node, std::initializer_list<const char*> ops) {
  return std::ranges::find(ops, node.op) != ops.end();
}

bool reshapes(const OnnxNode& node) {
  return op_is(node, {"Reshape", "Flatten", "Squeeze", "Unsqueeze"});
}

int64_t elements_after(const Shape& shape, int axis) {
  return element_count({shape.begin() + axis + 1, shape.end()});
}

using FeatureAxes = std::map<std::string, int>;

// Where the axis of the node's input i lies in its result y.
std::optional<int> followed_axis(const NodeContext& ctx, const OnnxNode& node, size_t i, int axis,
                                 const Proxy& y) {
  const Proxy& x = ctx.input_of(node, i);
  if (reshapes(node)) {
    for (int own = 0; own < y.rank(); ++own) {
      if (y.shape[own] == x.shape[axis] &&
          elements_after(y.shape, own) == elements_after(x.shape, axis)) {
        return own;
      }
    }
    return std::nullopt;
  }
  if (node.op == "Transpose") {
    if (!node.attributes.contains("perm")) {
      return x.rank() - 1 - axis;
    }
    const std::vector<double>& order = node.attributes.at("perm").array.values;
    const auto is_it = [&](double named) { return x.axis(static_cast<int64_t>(named)) == axis; };
    return static_cast<int>(std::ranges::find_if(order, is_it) - order.begin());
  }
  const bool moves_axes = op_is(node, {"MatMul", "Einsum", "Attention", "Gather", "GatherND"});
  const bool keeps_axis = x.rank() == y.rank() && x.shape[axis] == y.shape[axis];
  return keeps_axis && !moves_axes ? std::optional(axis) : std::nullopt;
}

std::optional<int> axis_of_result(const NodeContext& ctx, const OnnxNode& node, const Proxy& y,
                                  const FeatureAxes& axes) {
  const auto is_weight = [&](size_t i) {
    return !ctx.input_of(node, i).depends_on.samples && ctx.input_of(node, i).rank() == 2;
  };
  if (op_is(node, {"Conv", "ConvTranspose", "Gemm"})) {
    return 1;
  }
  if (node.op == "MatMul" && is_weight(1)) {
    return y.rank() - 1;
  }
  if (op_is(node, {"Softmax", "LogSoftmax"})) {
    const auto axis = node.attributes.find("axis");
    return y.axis(axis == node.attributes.end() ? -1 : std::llround(axis->second.array.values[0]));
  }
  std::set<std::optional<int>> found;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (const auto known = axes.find(node.inputs[i]); known != axes.end()) {
      found.insert(followed_axis(ctx, node, i, known->second, y));
    }
  }
  return found.size() == 1 ? *found.begin() : std::nullopt;
}

}  // namespace

FinalActivation final_activation(const OnnxGraph& graph) {
  std::string name = graph.outputs[0].name;
  bool picks = false;
  bool changes = false;
  bool exponentiates = false;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (std::ranges::count(node->outputs, name) == 0 || node->inputs.empty()) {
      continue;
    }
    if (op_is(*node, {"Softmax", "Sigmoid", "HardSigmoid"}) ||
        (node->op == "LogSoftmax" && exponentiates)) {
      return {&*node, !changes && (node->op == "Sigmoid" || (node->op == "Softmax" && !picks))};
    }
    if (op_is(*node, {"Slice", "Gather", "Split", "Expand"})) {
      picks = true;
    } else if (op_is(*node, {"Clip", "Resize", "Concat", "Pad", "Dropout", "Exp", "ReduceMean",
                             "ReduceMax", "AveragePool", "MaxPool", "GlobalAveragePool",
                             "GlobalMaxPool"})) {
      changes = true;
      exponentiates = exponentiates || node->op == "Exp";
    } else if (!reshapes(*node) && !op_is(*node, {"Transpose", "Identity", "Cast", "CastLike"})) {
      break;
    }
    name = node->inputs[0];
  }
  return {};
}

std::optional<int> feature_axis(const NodeContext& ctx, const OnnxGraph& graph) {
  FeatureAxes axes;
  for (const OnnxNode& node : graph.nodes) {
    const auto y = node.outputs.empty() ? ctx.tensors.end() : ctx.tensors.find(node.outputs[0]);
    if (y == ctx.tensors.end() || !y->second.depends_on.samples || y->second.rank() < 2) {
      continue;
    }
    if (const std::optional<int> axis = axis_of_result(ctx, node, y->second, axes)) {
      axes[y->first] = *axis;
    }
  }
  const auto found = axes.find(graph.outputs[0].name);
  return found == axes.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace lockstep::importing
