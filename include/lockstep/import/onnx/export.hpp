#pragma once

#include <string>
#include <vector>

#include "lockstep/core/assets.hpp"
#include "lockstep/core/tensor.hpp"

// The way back from a run on an ONNX file. `assets` are that run's.

namespace lockstep {

// The module's buffers that training does not change, and that no checkpoint has by name.
std::vector<NamedTensor> onnx_buffers(const Assets& assets);

// The run's graph with these weights, for inference. It can also be trained again.
void write_onnx(const std::string& path, const Assets& assets,
                const std::vector<TensorView>& weights);

}  // namespace lockstep
