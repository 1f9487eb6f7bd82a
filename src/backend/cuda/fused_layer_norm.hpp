#pragma once

// Layer norms that keep a row in registers, and so can do the element-wise work around them.

#include "backend/cuda/kernel.hpp"

namespace lockstep::cuda {

// Whether the kernels below take rows of this length.
bool fits_registers(int64_t columns);

Kernel fused_layer_norm(const LayerNorm& op, Setup& setup);
Kernel fused_layer_norm_grad(const LayerNormGrad& op, Setup& setup);

// The pass that sets the ops' fused forms. It runs after assign_strides and before fuse_epilogues.
void fuse_layer_norms(Graph& graph);

}  // namespace lockstep::cuda
