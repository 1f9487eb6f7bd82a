#pragma once

#include "backend/cuda/kernel.hpp"

namespace lockstep::cuda {

// Matrix products around a softmax kernel, for any shape and dtype.
Kernel plain_attention(const Attention& op, Setup& setup);
Kernel plain_attention_grad(const AttentionGrad& op, Setup& setup);

}  // namespace lockstep::cuda
