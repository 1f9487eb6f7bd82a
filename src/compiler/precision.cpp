// Mixed precision. The factors of products are rounded to 16 bits and so are their results, which
// then stay narrow through norms, activations and copies. Sums, losses, statistics and the
// gradients of weights are fp32, and so is whatever is added to an fp32 value of full size.

#include <algorithm>
#include <map>
#include <utility>

#include "compiler/passes.hpp"

namespace lockstep {
namespace {

bool is_factor(const Node& node, size_t input) {
  if (node.keeps_fp32) {
    return false;
  }
  if (const auto* forward = std::get_if<Attention>(&node.op)) {
    return std::cmp_less(input, forward->sources());
  }
  if (const auto* backward = std::get_if<AttentionGrad>(&node.op)) {
    return input != 2 && std::cmp_less(input, 3 + backward->attention.sources());
  }
  return is_one_of<MatMul, Conv, ConvInputGrad, ConvWeightGrad>(node.op) && input < 2;
}

// An activation or its gradient, as against statistics and the gradients of gains.
bool is_activation(const Node& node, size_t output) {
  return output == 0 || is_one_of<AttentionGrad>(node.op) ||
         (is_one_of<BatchNormGrad>(node.op) && output == 3);
}

// Functions whose results leave the range of fp16, or lose their meaning in 8 bits.
bool needs_range(const Node& map) {
  const ElementwiseFunction& function = std::get<Elementwise>(map.op).function;
  const bool is_square =
      std::holds_alternative<Multiply>(function) && map.inputs[0] == map.inputs[1];
  return is_square ||
         std::visit(
             []<class Function>(const Function& /*function*/) {
               return std::is_same_v<Function, Exp> || std::is_same_v<Function, Log> ||
                      std::is_same_v<Function, Log1p> || std::is_same_v<Function, Power> ||
                      std::is_same_v<Function, InverseSqrt> || std::is_same_v<Function, Softplus> ||
                      std::is_same_v<Function, LogStudentPeak>;
             },
             function);
}

class FormatChooser {
 public:
  explicit FormatChooser(Graph& graph)
      : graph_(graph),
        only_factor_(graph.values.size(), true),
        is_weight_gradient_(graph.values.size()),
        is_mask_(graph.values.size()) {}

  void run() {
    find_uses();
    for (Node& node : std::exchange(graph_.nodes, {})) {
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        if (is_factor(node, i)) {
          node.inputs[i] = in_format(node.inputs[i], graph_.product_format, node.layer);
        }
      }
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        Value& result = graph_.values[node.outputs[i]];
        if (result.type == DType::f32 && is_activation(node, i) && gives_half(node)) {
          result.format = graph_.product_format;
        }
      }
      graph_.nodes.push_back(std::move(node));
    }
    for (ValueId& output : graph_.outputs) {
      output = in_format(output, DType::f32, "output");
    }
  }

 private:
  int64_t size(ValueId id) const { return element_count(graph_.values[id].shape); }
  bool is_half(ValueId id) const { return graph_.values[id].format != DType::f32; }

  void find_uses() {
    for (const ValueId id : graph_.outputs) {
      only_factor_[id] = false;
    }
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
      if (is_one_of<DropoutMask>(node->op)) {
        is_mask_[node->outputs[0]] = true;
      }
      for (size_t i = 0; i < node->inputs.size() && !is_one_of<ActivationStats>(node->op); ++i) {
        const ValueId id = node->inputs[i];
        const bool passes_on = is_one_of<Reshape>(node->op) && only_factor_[node->outputs[0]];
        only_factor_[id] = only_factor_[id] && (passes_on || is_factor(*node, i));
        const bool is_part = is_one_of<Reshape, Strided, StridedGrad, Elementwise>(node->op) &&
                             is_weight_gradient_[node->outputs[0]];
        is_weight_gradient_[id] =
            is_weight_gradient_[id] || is_part || is_one_of<AddGradient>(node->op);
      }
    }
  }

  bool gives_half(const Node& node) const {
    const ValueId result = node.outputs[0];
    if (is_one_of<Reshape>(node.op)) {
      return is_half(node.inputs[0]);
    }
    if (node.keeps_fp32 || is_weight_gradient_[result] || is_one_of<ConvWeightGrad>(node.op)) {
      return false;
    }
    if (!node.inputs.empty() && is_factor(node, 0)) {
      return true;
    }
    // A value that only products read is written narrow at once, which saves a copy.
    if (is_one_of<Elementwise>(node.op)) {
      return only_factor_[result] || (!needs_range(node) && reads_half(node));
    }
    if (is_one_of<Concat>(node.op)) {
      return only_factor_[result] ||
             std::ranges::all_of(node.inputs, [&](ValueId id) { return is_half(id); });
    }
    if (is_one_of<LayerNorm, Softmax>(node.op)) {
      return only_factor_[result];
    }
    if (is_one_of<BatchNormGrad, LayerNormGrad, CrossEntropyGrad>(node.op)) {
      return is_half(node.inputs[1]);
    }
    return is_one_of<BatchNorm, MaxPool, MaxPoolGrad, Strided, StridedGrad>(node.op) &&
           is_half(node.inputs[0]);
  }

  // Neither a bias nor a dropout mask widens a Elementwise's result.
  bool reads_half(const Node& map) const {
    const auto widens = [&](ValueId id) {
      return !is_half(id) && !is_mask_[id] && size(id) == size(map.outputs[0]);
    };
    return std::ranges::any_of(map.inputs, [&](ValueId id) { return is_half(id); }) &&
           std::ranges::none_of(map.inputs, widens);
  }

  ValueId in_format(ValueId id, DType format, const std::string& layer) {
    if (graph_.values[id].format == format) {
      return id;
    }
    if (!twins_.contains(id)) {
      twins_[id] = graph_.apply(Elementwise{Scale{1}}, {id}, layer);
      graph_.values[twins_[id]].format = format;
    }
    return twins_[id];
  }

  Graph& graph_;
  std::vector<bool> only_factor_;
  std::vector<bool> is_weight_gradient_;
  std::vector<bool> is_mask_;
  std::map<ValueId, ValueId> twins_;  // the same value in the other format
};

}  // namespace

void choose_formats(Graph& graph) {
  if (graph.product_format != DType::f32) {
    FormatChooser(graph).run();
  }
}

}  // namespace lockstep
