#include "backend/cpu/program.hpp"

#include "lockstep/compiler/passes.hpp"

namespace lockstep::cpu {
namespace {

// CPU kernels compute and store in fp32; with_rounding() then rounds their results.
void emulate_half(Graph& graph) {
  for (Value& value : graph.values) {
    if (is_half(value.dtype)) {
      value.rounded_to = value.dtype;
      value.dtype = DType::f32;
    }
  }
}

}  // namespace

std::vector<Pass> passes_for(ProgramOptions options) {
  std::vector<Pass> passes = {
      fuse_norm_residual,      fuse_norm_relu,       fuse_norm_pool, autocast,     fuse_matmul_bias,
      fuse_embedding_gradient, fuse_matmul_gradient, assign_strides, emulate_half,
  };
  if (options.recomputes) {
    passes.push_back(recompute_activations);
  }
  return passes;
}

}  // namespace lockstep::cpu
