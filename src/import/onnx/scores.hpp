#pragma once

#include <optional>

#include "import/onnx/node_context.hpp"

// What a graph shows about the scores in its first output.

namespace lockstep::importing {

struct FinalActivation {
  const OnnxNode* node = nullptr;  // null if the output holds logits
  // Without the node, the output would hold the logits of the same probabilities.
  bool can_be_skipped = false;
};

// The softmax or sigmoid that makes the output probabilities.
FinalActivation final_activation(const OnnxGraph& graph);

// The axis of a converted output that holds the last layer's channels or features, or that the last
// softmax ran along. Nothing if later ops hide it.
std::optional<int> feature_axis(const NodeContext& ctx, const OnnxGraph& graph);

}  // namespace lockstep::importing
