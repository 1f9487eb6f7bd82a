#include "backend/cuda/attention.hpp"

namespace lockstep::cuda {

template <>
Kernel make_kernel(const Attention& op, Setup& setup) {
  return plain_attention(op, setup);
}

template <>
Kernel make_kernel(const AttentionGrad& op, Setup& setup) {
  return plain_attention_grad(op, setup);
}

}  // namespace lockstep::cuda
