// A new fusion is a function here that rewrites the graph, a line in `passes`, and the kernel for
// the fused op. It goes before assign_strides unless it depends on strides.

#include "backend/cuda/program.hpp"

#include "backend/cuda/fuse_classifier.hpp"
#include "backend/cuda/fuse_products.hpp"
#include "backend/cuda/fused_layer_norm.hpp"
#include "backend/cuda/padding.hpp"
#include "lockstep/compiler/passes.hpp"
#include "lockstep/compiler/rewrite.hpp"

namespace lockstep::cuda {
namespace {

using enum MemoryFormat;

// Null unless the value is all of a parameter or a buffer, in row-major order.
const Value* whole_weights(const Graph& graph, ValueId id) {
  const Value& base = graph.values[graph.storage(id)];
  const Value& value = graph.values[id];
  const bool is_whole = value.is_dense(row_major) && value.size() == base.size();
  return base.region != Region::arena && is_whole ? &base : nullptr;
}

// Weights change once a step, so they are cast once a step and not in every grain: a Cast's readers
// get a copy that ResidentState keeps up to date.
void share_weight_casts(Graph& graph) {
  Rewrite rewrite(graph);
  std::vector<bool> has_view(graph.values.size());
  for (const Value& value : graph.values) {
    if (value.base != no_value &&
        !(value.is_dense(row_major) && value.size() == graph.values[value.base].size())) {
      has_view[value.base] = true;
    }
  }
  for (const Node& node : graph.nodes) {
    const Value* weights =
        function_of<Cast>(node.op) == nullptr ? nullptr : whole_weights(graph, node.inputs[0]);
    if (weights == nullptr || has_view[node.outputs[0]]) {
      continue;
    }
    if (Value& cast = graph.values[node.outputs[0]];
        is_half(cast.dtype) && cast.is_dense(row_major)) {
      cast.region = weights->region;
      cast.offset = weights->offset;
      cast.is_weight_copy = true;
      rewrite.remove(&node);
    }
  }
  rewrite.finish();
}

// The same for filters, which cuDNN wants channels-last.
void share_channels_last_filters(Graph& graph) {
  for (Node& node : graph.nodes) {
    const Value* weights =
        is_one_of<Conv, ConvInputGrad>(node.op) ? whole_weights(graph, node.inputs[1]) : nullptr;
    if (weights != nullptr && !graph.values[node.inputs[1]].is_dense(channels_last)) {
      Value filter = *weights;
      filter.shape = graph.shape(node.inputs[1]);
      filter.strides = dense_strides(filter.shape, channels_last);
      filter.is_weight_copy = true;
      node.inputs[1] = graph.add_value(filter);
    }
  }
}

// A filter's gradient that is only accumulated stays as cuDNN writes it: channels-last, and in the
// precision of its operands. An AddGradient that fuses a GatherGrad reads only row-major.
void accumulate_filter_gradients_directly(Graph& graph) {
  const Rewrite rewrite(graph);
  for (const Node& node : graph.nodes) {
    const auto* op = std::get_if<ConvWeightGrad>(&node.op);
    Node* add =
        op == nullptr || op->conv.is_pointwise() ? nullptr : rewrite.only_user(node.outputs[0]);
    if (add == nullptr || !is_one_of<AddGradient>(add->op) || add->inputs.size() > 1) {
      continue;
    }
    Value& gradient = graph.values[node.outputs[0]];
    if (graph.values[add->inputs[0]].size() == gradient.size()) {
      const DType x = graph.values[node.inputs[0]].dtype;
      gradient.dtype = x == graph.values[node.inputs[1]].dtype ? x : DType::f32;
      gradient.strides = dense_strides(gradient.shape, channels_last);
      add->inputs[0] = node.outputs[0];
    }
  }
}

}  // namespace

std::vector<Pass> passes_for(const FastPaths& paths, ProgramOptions options) {
  const std::pair<Pass, bool> all[] = {
      {fuse_norm_residual, paths.norms},
      {save_relu_masks, paths.norms},
      {fuse_norm_relu, paths.norms},
      {fuse_norm_pool_with_choice, paths.norms},
      {autocast, true},
      {fuse_embedding_gradient, true},
      {fuse_tied_embedding_gradient, paths.classifier},
      {pad_products, paths.padding},
      {fuse_classifier, paths.classifier},
      {fuse_matmul_bias, paths.epilogues},
      {cast_matmul_biases, paths.epilogues},
      {fuse_matmul_gelu, paths.epilogues},
      {fuse_matmul_gelu_gradient, paths.epilogues},
      {fuse_matmul_bias_gradient, paths.epilogues},
      {assign_strides, true},
      {read_padded_rows_in_place, paths.padding},
      {fuse_lookup_copy, true},
      {share_weight_casts, true},
      {share_channels_last_filters, true},
      {accumulate_filter_gradients_directly, true},
      {fuse_layer_norms, paths.norms},
      {fuse_epilogues, true},
      {recompute_activations, options.recomputes},
  };
  std::vector<Pass> passes;
  for (const auto& [pass, is_on] : all) {
    if (is_on) {
      passes.push_back(pass);
    }
  }
  return passes;
}

}  // namespace lockstep::cuda
