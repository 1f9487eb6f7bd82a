#pragma once

#include <string>
#include <vector>

#include "lockstep/core/assets.hpp"
#include "lockstep/core/schema.hpp"
#include "lockstep/core/tensor.hpp"
#include "lockstep/nn/net.hpp"

// Training an ONNX file, and the way back from such a run. `assets` are that run's.

namespace lockstep {

// The module's buffers that training does not change, and that no checkpoint has by name.
std::vector<NamedTensor> onnx_buffers(const Assets& assets);

// The run's graph with these weights, for inference on data as the run's files stored it. It can
// also be trained again. Returns a line on each input and on the prediction.
std::vector<std::string> write_onnx(const std::string& path, const Recipe& recipe,
                                    const Schema& schema, const Assets& assets,
                                    const std::vector<TensorView>& weights);

// The model of `--model FILE.onnx`.
Architecture onnx_architecture();

}  // namespace lockstep
