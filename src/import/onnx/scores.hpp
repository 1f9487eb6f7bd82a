#pragma once

#include <optional>

#include "import/onnx/node_context.hpp"

// What a graph shows about the scores in its first output.

namespace lockstep::importing {

// Cross-entropy applies a softmax, and binary cross-entropy a sigmoid, to logits. So a graph that
// ends in the same function is converted without it, and other probabilities are refused.
void skip_final_activation(NodeContext& ctx, const OnnxGraph& graph);

// Refuses a skipped softmax that ran along another axis.
void check_softmax_axis(const NodeContext& ctx, const OnnxGraph& graph, int class_axis);

// For a label at each position. The labels' shape is that of the scores without this axis.
int class_axis_of(const NodeContext& ctx, const OnnxGraph& graph, const Proxy& scores);

// The axis of a converted output that holds the last layer's channels or features, or that the last
// softmax ran along. Nothing if later ops hide it.
std::optional<int> feature_axis(const NodeContext& ctx, const OnnxGraph& graph);

}  // namespace lockstep::importing
