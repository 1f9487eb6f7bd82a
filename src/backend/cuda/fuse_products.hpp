#pragma once

// Graph passes that move work into the epilogue of a cuBLASLt product; MatMul::Fused describes the
// results. They run in this order, after autocast and fuse_matmul_bias and before assign_strides.
//
// ReLU stays a kernel of its own, because cuBLASLt's turns NaN into 0. So does the exact GELU:
// cuBLASLt has only the tanh form.

#include "lockstep/graph/graph.hpp"

namespace lockstep::cuda {

// cuBLASLt takes a bias in the dtype of the result. This adds the Cast, which share_weight_casts
// then makes once a step.
void cast_matmul_biases(Graph& graph);

// MatMul + tanh GELU, and MatMul + its gradient. Only in 16 bits, because NVIDIA does not say how
// exact the epilogue's tanh is.
void fuse_matmul_gelu(Graph& graph);
void fuse_matmul_gelu_gradient(Graph& graph);

// The Sum that gives a bias's gradient + the 16-bit MatMul that gives its weight's. cuBLASLt writes
// the sums in the dtype of the result, which is fp32 in this product and in no other of the layer.
void fuse_matmul_bias_gradient(Graph& graph);

}  // namespace lockstep::cuda
