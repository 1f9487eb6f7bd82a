#include "import/onnx/scores.hpp"

#include <algorithm>
#include <cmath>

#include "import/onnx/assets.hpp"
#include "import/onnx/model_importer.hpp"
#include "lockstep/core/error.hpp"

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

struct FinalActivation {
  const OnnxNode* node = nullptr;  // null if the output holds logits
  // Without the node, the output would hold the logits of the same probabilities.
  bool can_be_skipped = false;
};

// The softmax or sigmoid that makes the output probabilities.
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

}  // namespace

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

void skip_final_activation(NodeContext& ctx, const OnnxGraph& graph) {
  Net& net = *ctx.net;
  const FinalActivation last = final_activation(graph);
  if (last.node == nullptr || net.recipe.loss == Loss::mse || !net.has_loss()) {
    return;
  }
  const bool classifies = net.recipe.loss == Loss::cross_entropy;
  const std::string own = classifies ? "Softmax" : "Sigmoid";
  if (last.can_be_skipped && last.node->op == own) {
    ctx.skipped = last.node;
    return;
  }
  refuse_new_run(net,
                 fmt::format("the output holds probabilities from node {} ({}), and the loss would "
                             "apply a {} to them; end the module in its logits{}",
                             last.node->name, last.node->op, own,
                             !last.can_be_skipped ? ""
                             : classifies         ? ", or give --loss binary-cross-entropy"
                                                  : ", or give --loss cross-entropy"));
}

void check_softmax_axis(const NodeContext& ctx, const OnnxGraph& graph, int class_axis) {
  Net& net = *ctx.net;
  if (ctx.skipped != nullptr && feature_axis(ctx, graph) != class_axis) {
    refuse_new_run(net, fmt::format("the softmax of node {} is not over the classes, which are "
                                    "on axis {} of the output; end the module in its logits",
                                    ctx.skipped->name, class_axis));
  }
}

int class_axis_of(const NodeContext& ctx, const OnnxGraph& graph, const Proxy& scores) {
  Net& net = *ctx.net;
  const Shape& targets = net.shapes.output;
  const int last = scores.rank() - 1;
  const auto fits = [&](int axis) {
    return axis >= 1 && axis <= last &&
           without_ones(sample_of(with_ones_at(scores.shape, {axis}))) == without_ones(targets);
  };
  const std::string shape = shape_text(sample_of(scores.shape));
  if (const auto stated = static_cast<int>(net.recipe.class_axis); stated > 0) {
    if (!fits(stated)) {
      refuse("--class-axis is {}, but {} gives scores of N x {}, and the labels are N x {}", stated,
             net.recipe.name, shape, shape_text(targets));
    }
    return stated;
  }
  const int shown = feature_axis(ctx, graph).value_or(0);
  if (fits(shown) && !began_unchecked(net.model.assets())) {
    return shown;
  }
  if (!fits(1) && !fits(last)) {
    refuse(
        "{} gives scores of {} for each sample, so cross-entropy needs a label for each "
        "position, but the targets are {}; for targets that are values give --loss mse",
        net.recipe.name, shape, shape_text(targets));
  }
  const int axis = fits(last) && (last == 2 || !fits(1)) ? last : 1;
  if (last > 1 && fits(1) && fits(last) && scores.shape[1] > 1 && shown != axis) {
    refuse_new_run(net, fmt::format("the scores are N x {0}, so the classes could be on axis 1 or "
                                    "{1}; start the run with --class-axis 1 or --class-axis {1}",
                                    shape, last));
  }
  return axis;
}

}  // namespace lockstep::importing
