// Fuses the ops that follow a batch norm into it, forward and backward; see compiler/passes.hpp.

#include <algorithm>
#include <cmath>

#include "lockstep/compiler/passes.hpp"
#include "lockstep/compiler/rewrite.hpp"

namespace lockstep {
namespace {

// The node's function, if it is an Elementwise of that function which broadcasts nothing.
template <class Function>
const Function* unbroadcast(const Graph& graph, const Node* node) {
  const Function* function = node == nullptr ? nullptr : function_of<Function>(node->op);
  const auto is_full = [&](ValueId id) { return graph.shape(id) == graph.shape(node->outputs[0]); };
  return function != nullptr && std::ranges::all_of(node->inputs, is_full) ? function : nullptr;
}

Node* gradient_node(const Rewrite& rewrite, const Node& norm) {
  for (Node* user : rewrite.users(norm.outputs[1])) {
    if (is_one_of<BatchNormGrad>(user->op)) {
      return user;
    }
  }
  return nullptr;
}

class NormFuser {
 public:
  NormFuser(Graph& graph, Rewrite& rewrite, Node& norm)
      : graph_(graph),
        rewrite_(rewrite),
        forward_(norm),
        op_(std::get<BatchNorm>(norm.op)),
        backward_(gradient_node(rewrite, norm)),
        dy_producer_(backward_ == nullptr ? nullptr : rewrite.producer(backward_->inputs[0])) {}

  void fuse_relu() {
    Node* relu = relu_of(forward_.outputs[0]);
    if (op_.relu || relu == nullptr || !is_only_user_of_dy()) {
      return;
    }
    take_relu(relu);
    if (backward_ != nullptr) {
      skip_dy_producer();
    }
  }

  void fuse_residual() {
    const ValueId normed = forward_.outputs[0];
    Node* add = rewrite_.only_user(normed);
    if (unbroadcast<Add>(graph_, add) == nullptr) {
      return;
    }
    const ValueId residual = add->inputs[add->inputs[0] == normed ? 1 : 0];
    const Node* residual_producer = rewrite_.producer(residual);
    Node* relu = relu_of(add->outputs[0]);
    if (relu == nullptr || (residual_producer != nullptr && residual_producer > &forward_)) {
      return;
    }
    op_.adds_residual = true;
    forward_.inputs.push_back(residual);
    rewrite_.remove(add);
    take_relu(relu);
    if (backward_ == nullptr) {
      return;
    }
    // The fused gradient op runs where the ReLU's mask did, because the residual's other ops may
    // need the masked gradient.
    Node* mask = dy_producer_;
    backward_->op = BatchNormGrad{op_};
    backward_->inputs[0] = mask->inputs[0];
    backward_->inputs.push_back(forward_.outputs[0]);
    backward_->outputs.push_back(mask->outputs[0]);
    const Node* sum = rewrite_.producer(mask->inputs[0]);
    if (unbroadcast<Add>(graph_, sum) != nullptr && rewrite_.only_user(mask->inputs[0]) == mask) {
      backward_->inputs[0] = sum->inputs[0];
      backward_->inputs.push_back(sum->inputs[1]);
      rewrite_.remove(sum);
    }
    *mask = *backward_;
    rewrite_.remove(backward_);
  }

  void save_mask() {
    if (!op_.adds_residual || backward_ == nullptr) {
      return;
    }
    Shape shape = graph_.shape(forward_.outputs[0]);
    shape[1] /= BatchNorm::mask_bits(shape[1]);
    op_.saves_mask = true;
    forward_.outputs.push_back(graph_.add_value({{shape, DType::u8}}));
    backward_->op = BatchNormGrad{op_};
    backward_->inputs[6] = forward_.outputs[3];
  }

  void fuse_2x2_pool() {
    const Node* pool = halving_pool();
    if (pool != nullptr && window_of(*pool).size == 2 && window_of(*pool).padding == 0) {
      take_pool(*pool);
    }
  }

  void fuse_pool_with_choice() {
    const Node* pool = halving_pool();
    if (pool == nullptr || window_of(*pool).size < 2 || window_of(*pool).size > 3) {
      return;
    }
    op_.saves_choice = true;
    take_pool(*pool);
    forward_.outputs.push_back(graph_.add_value({{graph_.shape(pool->outputs[0]), DType::u8}}));
    if (backward_ != nullptr) {
      backward_->inputs.push_back(forward_.outputs[4]);
    }
  }

 private:
  static const WindowDim& window_of(const Node& pool) {
    return std::get<MaxPool>(pool.op).window.rows;
  }

  // The square, undilated max pool of stride 2 that alone uses y, if its gradient op gives the dy.
  const Node* halving_pool() const {
    const Node* pool = rewrite_.only_user(forward_.outputs[0]);
    if (op_.adds_residual || pool == nullptr || !is_one_of<MaxPool>(pool->op)) {
      return nullptr;
    }
    const Window& window = std::get<MaxPool>(pool->op).window;
    const auto halves = [&](const WindowDim& dim) {
      return dim.stride == 2 && dim.dilation == 1 && dim.size == window.rows.size &&
             dim.padding == window.rows.padding;
    };
    const ValueId choice = pool->outputs[1];
    const bool matches = backward_ == nullptr ? rewrite_.is_unused(choice)
                                              : dy_producer_ != nullptr &&
                                                    rewrite_.only_user(choice) == dy_producer_;
    return halves(window.rows) && halves(window.columns) && matches && is_only_user_of_dy()
               ? pool
               : nullptr;
  }

  void take_pool(const Node& pool) {
    op_.pools = true;
    op_.pool = window_of(pool);
    forward_.outputs[0] = pool.outputs[0];
    forward_.outputs.push_back(graph_.add_value({{graph_.shape(pool.outputs[0])}}));
    rewrite_.remove(&pool);
    if (backward_ != nullptr) {
      skip_dy_producer();
      backward_->inputs.push_back(forward_.outputs[3]);
    }
  }

  // The ReLU or ReLU6 that alone uses the value, if its gradient op (`mask`) gives the norm's dy.
  Node* relu_of(ValueId value) const {
    Node* relu = rewrite_.only_user(value, dy_producer_);
    const Node* mask = dy_producer_;
    if (unbroadcast<Relu>(graph_, relu) != nullptr) {
      const bool is_mask =
          unbroadcast<ReluGrad>(graph_, mask) != nullptr && mask->inputs[1] == relu->outputs[0];
      return backward_ == nullptr || is_mask ? relu : nullptr;
    }
    const Clip* clip = unbroadcast<Clip>(graph_, relu);
    if (clip == nullptr || std::get<Elementwise>(relu->op).backward || clip->low != 0 ||
        !(clip->high > 0)) {
      return nullptr;
    }
    const bool is_mask = unbroadcast<Clip>(graph_, mask) != nullptr &&
                         std::get<Elementwise>(mask->op).backward && mask->inputs[1] == value;
    return backward_ == nullptr || is_mask ? relu : nullptr;
  }

  bool is_only_user_of_dy() const {
    return backward_ == nullptr || rewrite_.only_user(backward_->inputs[0]) == backward_;
  }

  void take_relu(const Node* relu) {
    const Clip* clip = unbroadcast<Clip>(graph_, relu);
    op_.relu = true;
    op_.ceiling = clip == nullptr ? INFINITY : clip->high;
    forward_.outputs[0] = relu->outputs[0];
    rewrite_.remove(relu);
  }

  void skip_dy_producer() {
    backward_->op = BatchNormGrad{op_};
    backward_->inputs[0] = dy_producer_->inputs[0];
    rewrite_.remove(dy_producer_);
  }

  Graph& graph_;
  Rewrite& rewrite_;
  Node& forward_;
  BatchNorm& op_;
  Node* backward_;     // null if no gradient passes through the norm
  Node* dy_producer_;  // of the backward node's dy
};

void fuse_each_norm(Graph& graph, void (NormFuser::*fuse)()) {
  Rewrite rewrite(graph);
  for (Node& node : graph.nodes) {
    if (is_one_of<BatchNorm>(node.op)) {
      (NormFuser(graph, rewrite, node).*fuse)();
    }
  }
  rewrite.finish();
}

}  // namespace

void fuse_norm_residual(Graph& graph) {
  fuse_each_norm(graph, &NormFuser::fuse_residual);
}

void save_relu_masks(Graph& graph) {
  fuse_each_norm(graph, &NormFuser::save_mask);
}

void fuse_norm_relu(Graph& graph) {
  fuse_each_norm(graph, &NormFuser::fuse_relu);
}

void fuse_norm_pool(Graph& graph) {
  fuse_each_norm(graph, &NormFuser::fuse_2x2_pool);
}

void fuse_norm_pool_with_choice(Graph& graph) {
  fuse_each_norm(graph, &NormFuser::fuse_pool_with_choice);
}

}  // namespace lockstep
