#pragma once

#include "lockstep/graph/graph.hpp"

// The fusions at the end of a network. Both run after autocast and before assign_strides.

namespace lockstep::cuda {

// CrossEntropy + CrossEntropyGrad, where the loss's gradient is a LossSeed or a part of one. Sets
// `gives_gradient`. The LossSeed stays, because the NaN report takes it as the backward pass's
// start.
void fuse_classifier(Graph& graph);

inline constexpr int max_fused_lookups = 2;  // a translation model's source and target

// GatherGrads + Adds + AddGradient, for a table that is also a layer's weight. The AddGradient's
// `rows` is then the table's. It takes (dy, indices) for each lookup, and last the rest of the
// gradient. The terms are added in the same order as before, so no bit changes.
void fuse_tied_embedding_gradient(Graph& graph);

}  // namespace lockstep::cuda
