// Folds the ops that follow a batch norm into it, forward and backward. The forms are listed in
// device/schedule.hpp.

#include <cmath>

#include "compiler/passes.hpp"
#include "compiler/rewrite.hpp"

namespace lockstep {
namespace {

class NormFuser {
 public:
  NormFuser(Graph& graph, const Abilities& abilities, Rewrite& rewrite, Node& norm)
      : graph_(graph),
        abilities_(abilities),
        rewrite_(rewrite),
        forward_(norm),
        op_(std::get<BatchNorm>(norm.op)),
        backward_(rewrite.user_with<BatchNormGrad>(norm.outputs[1])),
        gradient_maker_(backward_ == nullptr ? nullptr : rewrite.maker(backward_->inputs[0])) {}

  void fold_relu() {
    Node* relu = relu_of(forward_.outputs[0]);
    if (op_.relu || relu == nullptr || !alone_takes_gradient()) {
      return;
    }
    absorb_relu(relu);
    if (backward_ != nullptr) {
      skip_gradient_maker();
    }
  }

  void fold_residual_and_relu() {
    const ValueId normed = forward_.outputs[0];
    Node* add = rewrite_.only_user(normed);
    if (!abilities_.norm_residual || plain_map<Add>(graph_, add) == nullptr) {
      return;
    }
    const ValueId residual = add->inputs[add->inputs[0] == normed ? 1 : 0];
    const Node* residual_maker = rewrite_.maker(residual);
    Node* relu = relu_of(add->outputs[0]);
    if (relu == nullptr || (residual_maker != nullptr && residual_maker > &forward_)) {
      return;
    }
    op_.adds_residual = true;
    forward_.inputs.push_back(residual);
    rewrite_.remove(add);
    absorb_relu(relu);
    if (backward_ == nullptr) {
      return;
    }
    // It takes the mask's place, because the residual's other ops may need the masked gradient.
    Node* mask = gradient_maker_;
    backward_->op = BatchNormGrad{op_};
    backward_->inputs[0] = mask->inputs[0];
    backward_->inputs.push_back(forward_.outputs[0]);
    backward_->outputs.push_back(mask->outputs[0]);
    const Node* sum = rewrite_.maker(mask->inputs[0]);
    if (plain_map<Add>(graph_, sum) != nullptr && rewrite_.only_user(mask->inputs[0]) == mask) {
      backward_->inputs[0] = sum->inputs[0];
      backward_->inputs.push_back(sum->inputs[1]);
      rewrite_.remove(sum);
    }
    *mask = *backward_;
    rewrite_.remove(backward_);
  }

  void fold_pool() {
    Node* pool = rewrite_.only_user(forward_.outputs[0]);
    if (!abilities_.norm_pool || op_.adds_residual || !halves_maps(pool)) {
      return;
    }
    const ValueId choice = pool->outputs[1];
    const bool matches = backward_ == nullptr ? rewrite_.is_unused(choice)
                                              : gradient_maker_ != nullptr &&
                                                    rewrite_.only_user(choice) == gradient_maker_;
    if (!matches || !alone_takes_gradient()) {
      return;
    }
    op_.pools = true;
    forward_.outputs[0] = pool->outputs[0];
    forward_.outputs.push_back(graph_.add_value({graph_.shape(pool->outputs[0])}));
    rewrite_.remove(pool);
    if (backward_ != nullptr) {
      skip_gradient_maker();
      backward_->inputs.push_back(forward_.outputs[3]);
    }
  }

 private:
  static bool halves_maps(const Node* node) {
    const MaxPool* pool = node == nullptr ? nullptr : std::get_if<MaxPool>(&node->op);
    const auto halves = [](const WindowDim& slide) {
      return slide.size == 2 && slide.stride == 2 && slide.padding == 0 && slide.dilation == 1;
    };
    return pool != nullptr && halves(pool->window.rows) && halves(pool->window.columns);
  }

  // The ReLU or ReLU6 that alone uses the value, if its mask is what makes the norm's gradient.
  Node* relu_of(ValueId value) const {
    Node* relu = rewrite_.only_user(value, gradient_maker_);
    const Node* mask = gradient_maker_;
    if (plain_map<Relu>(graph_, relu) != nullptr) {
      const bool is_mask =
          plain_map<ReluGrad>(graph_, mask) != nullptr && mask->inputs[1] == relu->outputs[0];
      return backward_ == nullptr || is_mask ? relu : nullptr;
    }
    const Clip* clip = plain_map<Clip>(graph_, relu);
    if (!abilities_.norm_ceiling || clip == nullptr || std::get<Elementwise>(relu->op).backward ||
        clip->low != 0 || !(clip->high > 0)) {
      return nullptr;
    }
    const bool is_mask = plain_map<Clip>(graph_, mask) != nullptr &&
                         std::get<Elementwise>(mask->op).backward && mask->inputs[1] == value;
    return backward_ == nullptr || is_mask ? relu : nullptr;
  }

  bool alone_takes_gradient() const {
    return backward_ == nullptr || rewrite_.only_user(backward_->inputs[0]) == backward_;
  }

  void absorb_relu(const Node* relu) {
    const Clip* clip = plain_map<Clip>(graph_, relu);
    op_.relu = true;
    op_.ceiling = clip == nullptr ? INFINITY : clip->high;
    forward_.outputs[0] = relu->outputs[0];
    rewrite_.remove(relu);
  }

  void skip_gradient_maker() {
    backward_->op = BatchNormGrad{op_};
    backward_->inputs[0] = gradient_maker_->inputs[0];
    rewrite_.remove(gradient_maker_);
  }

  Graph& graph_;
  const Abilities& abilities_;
  Rewrite& rewrite_;
  Node& forward_;
  BatchNorm& op_;
  Node* backward_;        // null if no gradient passes through the norm
  Node* gradient_maker_;  // of the backward node's dy
};

}  // namespace

void fuse_norms(Graph& graph, const Abilities& abilities) {
  for (const auto fold :
       {&NormFuser::fold_residual_and_relu, &NormFuser::fold_relu, &NormFuser::fold_pool}) {
    Rewrite rewrite(graph);
    for (Node& node : graph.nodes) {
      if (is_one_of<BatchNorm>(node.op)) {
        (NormFuser(graph, abilities, rewrite, node).*fold)();
      }
    }
    rewrite.finish();
  }
}

}  // namespace lockstep
