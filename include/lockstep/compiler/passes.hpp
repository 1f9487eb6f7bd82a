#pragma once

#include "lockstep/graph/graph.hpp"

// The graph passes that more than one back end may use, in the order in which they run. Each back
// end lists its own in its passes.cpp, with only the fusions that it has kernels for.

namespace lockstep {

// BatchNorm + residual + ReLU. Sets `adds_residual` and `relu`: (x, weight, bias, residual) gives
// relu(norm + residual). The gradient op also takes y, and perhaps a second dy to add to the first.
// Its fourth output is the masked dy, which is the residual's gradient.
void fuse_norm_residual(Graph& graph);

// After fuse_norm_residual. Sets `saves_mask`: with B = mask_bits(C), a fourth output in u8,
// {N, C / B, ...}, has bit c % B set where the ReLU passes channel c's gradient. The gradient op
// takes that in place of y.
void save_relu_masks(Graph& graph);

// BatchNorm + ReLU or ReLU6. Sets `relu` and `ceiling`. The gradient op computes y again from x,
// and lets dy through where 0 < y < ceiling.
void fuse_norm_relu(Graph& graph);

// BatchNorm + a 2x2 max pool of stride 2, never with a residual. Sets `pools`: y is pooled, and a
// fourth output of y's shape holds the x that won each window. The gradient op also takes that, and
// gives dy to the first x that equals it.
void fuse_norm_pool(Graph& graph);

// The same for a square pool of stride 2 and size 2 or 3, whose windows may overlap. Also sets
// `saves_choice`: a fifth output, in u8, is MaxPool's choice, and the gradient op takes that too.
void fuse_norm_pool_with_choice(Graph& graph);

// Mixed precision: gives floats Graph::autocast_dtype as each op's Autocast says, and adds Casts.
void autocast(Graph& graph);

// MatMul + bias. The bias becomes the MatMul's third input.
void fuse_matmul_bias(Graph& graph);

// GatherGrad + AddGradient, so that a table's gradient is never stored. The AddGradient then takes
// (dy, indices), and its `rows` is the table's.
void fuse_embedding_gradient(Graph& graph);

// MatMul + AddGradient. The AddGradient then takes (a {K, M}, b {K, N}), and adds a^T b.
void fuse_matmul_gradient(Graph& graph);

// Gives every value its strides, and adds a Copy wherever an op Needs others. Reshape and View
// nodes are gone afterwards: their results have a `base` instead.
void assign_strides(Graph& graph);

// Lookup + the Copy that makes its result channels-last. The Lookup then writes that format.
void fuse_lookup_copy(Graph& graph);

// Turns an AddGradient or AddMoments into an Epilogue of the norm or Sum that computes its input.
void fuse_epilogues(Graph& graph);

// Last of all, so that it copies the very ops that the other passes chose. Drops most activations
// after the forward pass, and computes each again just before the backward pass reads it. It leaves
// a graph without gradients as it is.
void recompute_activations(Graph& graph);

}  // namespace lockstep
