// Fuses the residual add, its dropout, the casts and the bias gradient around a layer norm into it.
// A fused node stays where the norm was. Operands are matched by their storage, and in memory
// order, so reshapes between the nodes do not matter.

#include <algorithm>
#include <set>

#include "backend/cuda/fused_layer_norm.hpp"
#include "lockstep/compiler/rewrite.hpp"

namespace lockstep::cuda {
namespace {

// A Multiply by a DropoutMask.
struct DropoutMatch {
  Node* multiply = nullptr;
  ValueId input = no_value;
  BranchDropout dropout = {};
};

class LayerNormFuser {
 public:
  explicit LayerNormFuser(Graph& graph) : graph_(graph), rewrite_(graph) {}

  template <class OpType>
  void run() {
    for (Node& node : graph_.nodes) {
      if (auto* op = std::get_if<OpType>(&node.op)) {
        norm_ = &node;
        shape_ = graph_.shape(node.outputs[0]);
        if (fits_registers(shape_.back())) {
          fuse(*op);
        }
      }
    }
    rewrite_.finish();
  }

 private:
  void fuse(LayerNorm& op) {
    fuse_residual(op);
    if (Node* cast = half_cast_of(norm_->outputs[0])) {
      op.rounds_copy = true;
      norm_->outputs.push_back(take_result(cast));
    }
  }

  void fuse_residual(LayerNorm& op) {
    const ValueId sum = norm_->inputs[0];
    Node* add = rewrite_.producer(sum);
    const auto is_earlier = [&](const Node* user) { return user < norm_; };
    if (!is_whole(sum) || !is_in_step<Add>(add) ||
        std::ranges::any_of(rewrite_.users(sum), is_earlier)) {
      return;
    }
    ValueId x = add->inputs[0];
    ValueId branch = add->inputs[1];
    if (dropout_before(branch, add).multiply == nullptr &&
        dropout_before(x, add).multiply != nullptr) {
      std::swap(x, branch);
    }
    if (const DropoutMatch match = dropout_before(branch, add); match.multiply != nullptr) {
      op.dropout = match.dropout;
      branch = match.input;
      take(match.multiply);
    }
    op.adds_residual = true;
    norm_->inputs[0] = as_rows(x);
    norm_->inputs.push_back(as_rows(branch));
    norm_->outputs.push_back(take_result(add));
  }

  void fuse(LayerNormGrad& op) {
    const ValueId dy = norm_->inputs[0];
    if (Node* add = rewrite_.producer(dy);
        is_whole(dy) && is_in_step<Add>(add) && rewrite_.only_user(dy) == norm_) {
      op.adds_to_dy = true;
      norm_->inputs[0] = as_rows(add->inputs[0]);
      norm_->inputs.push_back(as_rows(add->inputs[1]));
      take(add);
    }
    if (Node* add = rewrite_.only_user(norm_->outputs[0]); is_in_step<Add>(add)) {
      const ValueId term = add->inputs[graph_.storage(add->inputs[0]) == norm_->outputs[0] ? 1 : 0];
      if (const Node* producer = rewrite_.producer(term); producer == nullptr || producer < norm_) {
        op.adds_to_dx = true;
        norm_->inputs.push_back(as_rows(term));
        norm_->outputs[0] = take_result(add);
      }
    }
    fuse_branch(op);
  }

  // The readers of dx that lead into the residual branch before the norm.
  void fuse_branch(LayerNormGrad& op) {
    const DropoutMatch match = dropout_after(norm_->outputs[0]);
    const ValueId gradient =
        match.multiply == nullptr ? norm_->outputs[0] : match.multiply->outputs[0];
    Node* sum = column_sum_of(gradient);
    Node* stored = half_cast_of(gradient);
    if (match.multiply != nullptr) {
      op.dropout = match.dropout;
      take(match.multiply);
      if (stored == nullptr || rewrite_.only_user(gradient, sum) != stored) {
        stored = match.multiply;
      }
    }
    if (sum != nullptr) {
      op.sums_columns = true;
      norm_->outputs.push_back(sum->outputs[0]);
      take(sum);
    }
    if (stored != nullptr) {
      op.gives_branch = true;
      norm_->outputs.push_back(take_result(stored));
    }
  }

  bool is_whole(ValueId id) const {
    return graph_.values[id].size() == graph_.values[graph_.storage(id)].size();
  }

  // Whether the node is an Elementwise of this function, and not yet fused, whose operands are
  // whole arrays of floats in one memory order.
  template <class Function>
  bool is_in_step(const Node* node) const {
    if (node == nullptr || taken_.contains(node) || function_of<Function>(node->op) == nullptr) {
      return false;
    }
    const Value& result = graph_.values[node->outputs[0]];
    return std::ranges::all_of(node->inputs, [&](ValueId id) {
      const Value& input = graph_.values[id];
      return is_float(input.dtype) && input.shape == result.shape &&
             input.is_dense(result.format()) && is_whole(id);
    });
  }

  DropoutMatch as_dropout(Node* node) const {
    for (int i = 0; i < 2 && is_in_step<Multiply>(node); ++i) {
      const Node* source = rewrite_.producer(node->inputs[i]);
      const auto* mask = source == nullptr ? nullptr : std::get_if<DropoutMask>(&source->op);
      const int64_t rows = element_count(shape_) / shape_.back();
      if (mask != nullptr && rows % mask->shape[0] == 0) {
        return {node, node->inputs[1 - i], {mask->probability, mask->key, rows / mask->shape[0]}};
      }
    }
    return {};
  }

  // The dropout that gives the value to `user` alone.
  DropoutMatch dropout_before(ValueId id, const Node* user) const {
    return as_dropout(rewrite_.only_user(id) == user ? rewrite_.producer(id) : nullptr);
  }

  DropoutMatch dropout_after(ValueId id) const {
    for (Node* user : rewrite_.users(id)) {
      if (const DropoutMatch match = as_dropout(user); match.multiply != nullptr) {
        return match;
      }
    }
    return {};
  }

  Node* half_cast_of(ValueId id) const {
    for (Node* user : rewrite_.users(id)) {
      if (is_in_step<Cast>(user) && graph_.values[id].dtype == DType::f32 &&
          is_half(graph_.values[user->outputs[0]].dtype)) {
        return user;
      }
    }
    return nullptr;
  }

  Node* column_sum_of(ValueId id) const {
    const std::array<int64_t, 3> down_columns = {1, element_count(shape_) / shape_.back(),
                                                 shape_.back()};
    for (Node* user : rewrite_.users(id)) {
      const auto* sum = std::get_if<Sum>(&user->op);
      if (sum != nullptr && sum->extents(graph_.shape(user->inputs[0])) == down_columns) {
        return user;
      }
    }
    return nullptr;
  }

  // A view of a whole array in the norm's shape.
  ValueId as_rows(ValueId id) {
    Value view = {{shape_, graph_.values[id].dtype}};
    view.base = graph_.storage(id);
    return graph_.add_value(view);
  }

  void take(const Node* node) {
    taken_.insert(node);
    rewrite_.remove(node);
  }

  // Removes the node, and returns its result in the norm's shape, by which the NaN report follows
  // samples. The result's readers get a view in its old shape.
  ValueId take_result(const Node* node) {
    take(node);
    const ValueId id = node->outputs[0];
    Value view = graph_.values[id];
    view.base = id;
    const ValueId old = graph_.add_value(view);
    graph_.values[id].shape = shape_;
    graph_.values[id].strides = dense_strides(shape_);
    for (Node* user : rewrite_.users(id)) {
      std::ranges::replace(user->inputs, id, old);
    }
    std::ranges::replace(graph_.outputs, id, old);
    return id;
  }

  Graph& graph_;
  Rewrite rewrite_;
  std::set<const Node*> taken_;
  Node* norm_ = nullptr;
  Shape shape_;  // of the norm's x
};

void remove_unused_masks(Graph& graph) {
  Rewrite rewrite(graph);
  for (const Node& node : graph.nodes) {
    if (is_one_of<DropoutMask>(node.op) && rewrite.is_unused(node.outputs[0])) {
      rewrite.remove(&node);
    }
  }
  rewrite.finish();
}

}  // namespace

void fuse_layer_norms(Graph& graph) {
  LayerNormFuser(graph).run<LayerNorm>();
  LayerNormFuser(graph).run<LayerNormGrad>();
  remove_unused_masks(graph);
}

}  // namespace lockstep::cuda
