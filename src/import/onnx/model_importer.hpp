#pragma once

#include "lockstep/formats/onnx.hpp"
#include "lockstep/nn/net.hpp"

namespace lockstep::importing {

// As Architecture::build.
ValueId add_onnx_graph(Net& net);

// ---- What the data and the graph must agree on

bool is_static(const Shape& shape);  // it has no symbolic axis
// One score for each class, as {N, K} or {N, K, 1, 1}.
bool scores_whole_samples(const Shape& output);
bool takes_labels(const OnnxValue& targets);
// The inputs after the first, without the targets of --loss output.
Schema extra_inputs(const ModelRecipe& recipe, const OnnxGraph& graph);
bool reads_text(const ModelRecipe& recipe);

}  // namespace lockstep::importing
