#pragma once

#include "lockstep/nn/architecture.hpp"

namespace lockstep {

// The model of `--model FILE.onnx`.
Architecture onnx_architecture();

}  // namespace lockstep
