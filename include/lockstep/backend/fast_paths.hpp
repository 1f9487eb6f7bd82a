#pragma once

#include <string>

namespace lockstep {

// A GPU's fast paths; see --kernels. Each has a plain one to fall back to, which rounds otherwise.
struct FastPaths {
  bool attention = true;     // cuDNN's fused attention
  bool convolutions = true;  // cuDNN's convolutions
  bool epilogues = true;     // bias and activation inside a matrix product
  bool padding = true;       // odd sizes rounded up for the tensor cores
  bool norms = true;         // residual, activation and pool inside a norm
  bool classifier = true;    // softmax, loss and gradient in one kernel
  bool graphs = true;        // CUDA graphs; only this one changes no bit
};

// From and to "fused", "plain" or a list such as "no-attention,no-norms".
FastPaths parse_fast_paths(const std::string& text);
std::string fast_paths_text(const FastPaths& paths);

}  // namespace lockstep
