// Derivatives are composed of ops, so they are written once for every back end.

#include "graph/derivatives.hpp"

#include "lockstep/core/error.hpp"
#include "lockstep/graph/builder.hpp"

namespace lockstep {
namespace {

// Each call gives the gradient of input `i` of one node.
class Derivative : Builder {
 public:
  Derivative(Graph& target, const Node& node, ValueId gradient)
      : Builder(target, node.layer), node_(node), dy_(gradient) {}

  ValueId of(const MatMul& op, int i) {
    const bool ta = op.transpose_a;
    const bool tb = op.transpose_b;
    if (i == 0) {
      return ta ? apply(MatMul{tb, true}, {in_[1], dy_}) : apply(MatMul{false, !tb}, {dy_, in_[1]});
    }
    return tb ? apply(MatMul{true, ta}, {dy_, in_[0]}) : apply(MatMul{!ta, false}, {in_[0], dy_});
  }

  ValueId of(const Conv& op, int i) {
    return i == 0 ? apply(ConvInputGrad{op, shape(in_[0])}, {dy_, in_[1]})
                  : apply(ConvWeightGrad{op}, {in_[0], dy_});
  }

  ValueId of(const ConvInputGrad& op, int i) {
    return i == 0 ? apply(op.conv, {dy_, in_[1]}) : apply(ConvWeightGrad{op.conv}, {dy_, in_[0]});
  }

  ValueId of(const MaxPool& op, int /*i*/) {
    return apply(MaxPoolGrad{op.window, shape(in_[0])}, {dy_, out_[1]});
  }

  ValueId of(const BatchNorm& op, int i) {
    return jointly(BatchNormGrad{op}, {dy_, in_[0], in_[1], in_[2], out_[1], out_[2]}, i);
  }

  ValueId of(const LayerNorm& /*op*/, int i) {
    return jointly(LayerNormGrad{}, {dy_, in_[0], in_[1], out_[1], out_[2]}, i);
  }

  ValueId of(const Softmax& op, int /*i*/) {
    return apply(SoftmaxGrad{op.logarithm}, {dy_, out_[0]});
  }

  ValueId of(const Attention& op, int i) {
    if (i >= op.sources()) {
      fail("the bias of the attention in layer {} cannot be trained", layer);
    }
    std::vector<ValueId> operands = {dy_, out_[0], out_[1]};
    operands.insert(operands.end(), in_.begin(), in_.end());
    return jointly(AttentionGrad{op}, operands, i);
  }

  ValueId of(const CrossEntropy& op, int /*i*/) {
    return apply(CrossEntropyGrad{op.smoothing}, {dy_, in_[0], in_[1], out_[4]});
  }

  ValueId of(const NearestCode& op, int i) {
    return jointly(NearestCodeGrad{op.norm}, {dy_, in_[0], in_[1], out_[1]}, i);
  }

  ValueId of(const Sum& /*op*/, int /*i*/) { return broadcast(dy_, shape(in_[0])); }
  ValueId of(const Reshape& /*op*/, int /*i*/) { return reshape(dy_, shape(in_[0])); }
  ValueId of(const Strided& op, int /*i*/) { return apply(StridedGrad{op, shape(in_[0])}, {dy_}); }
  ValueId of(const StridedGrad& op, int /*i*/) { return apply(op.copy, {dy_}); }
  ValueId of(const Gather& /*op*/, int /*i*/) {
    return apply(GatherGrad{shape(in_[0])}, {dy_, in_[1]});
  }

  ValueId of(const Concat& op, int i) {
    int64_t first = 0;
    for (int before = 0; before < i; ++before) {
      first += shape(in_[before])[op.axis];
    }
    return slice(dy_, op.axis, first, shape(in_[i])[op.axis]);
  }

  ValueId of(const Elementwise& op, int i) {
    const ValueId full = visit_function(op, [&](auto function) { return of(function, i); });
    return full == no_value ? no_value : sum_to(full, shape(in_[i]));
  }

  ValueId of(Scale function, int /*i*/) { return scale(dy_, function.factor); }
  ValueId of(Shift /*shift*/, int /*i*/) { return dy_; }
  ValueId of(Add /*add*/, int /*i*/) { return dy_; }
  ValueId of(Subtract /*subtract*/, int i) { return i == 0 ? dy_ : scale(dy_, -1); }
  ValueId of(Multiply /*multiply*/, int i) { return multiply(dy_, in_[1 - i]); }
  ValueId of(Relu /*relu*/, int /*i*/) { return map(ReluGrad{}, dy_, out_[0]); }
  ValueId of(ReluGrad mask, int i) { return i == 0 ? map(mask, dy_, in_[1]) : no_value; }
  ValueId of(KeepWhere mask, int i) { return i == 0 ? map(mask, dy_, in_[1]) : no_value; }
  ValueId of(StraightThrough /*through*/, int i) { return i == 0 ? dy_ : no_value; }
  static ValueId of(Less /*less*/, int /*i*/) { return no_value; }
  static ValueId of(Equal /*equal*/, int /*i*/) { return no_value; }
  static ValueId of(Floor /*floor*/, int /*i*/) { return no_value; }

  ValueId of(Divide /*divide*/, int i) {
    const ValueId quotient = divide(dy_, in_[1]);
    return i == 0 ? quotient : scale(multiply(quotient, out_[0]), -1);
  }

  // A tie shares the gradient, as in PyTorch.
  ValueId of(Maximum /*maximum*/, int i) {
    const ValueId wins = map(Less{}, in_[1 - i], in_[i]);
    const ValueId ties = map(Equal{}, in_[0], in_[1]);
    return multiply(dy_, add(wins, scale(ties, 0.5)));
  }

  template <class Other>
  ValueId of(const Other& op, int /*i*/) {
    if constexpr (HasSlope<Other>) {
      return apply(Elementwise{op, {}, true}, {dy_, in_[0]});
    } else {
      fail("{} in layer {} has no derivative", op_name(node_.op), layer);
    }
  }

 private:
  // Where one node gives the gradients of all inputs.
  ValueId jointly(const Op& op, const std::vector<ValueId>& operands, int i) {
    if (joint_.empty()) {
      joint_ = add_node(op, operands);
    }
    return joint_[i];
  }

  const Node& node_;
  const std::vector<ValueId>& in_ = node_.inputs;
  const std::vector<ValueId>& out_ = node_.outputs;
  ValueId dy_;
  std::vector<ValueId> joint_;
};

}  // namespace

std::vector<ValueId> add_derivative(Graph& graph, const Node& node, ValueId gradient,
                                    const std::vector<bool>& wanted) {
  Derivative derivative(graph, node, gradient);
  std::vector<ValueId> gradients(node.inputs.size(), no_value);
  for (int i = 0; i < std::ssize(gradients); ++i) {
    if (wanted[i]) {
      gradients[i] = std::visit([&](const auto& op) { return derivative.of(op, i); }, node.op);
    }
  }
  return gradients;
}

}  // namespace lockstep
