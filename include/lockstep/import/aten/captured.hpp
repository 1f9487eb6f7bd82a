#pragma once

#include <string>
#include <vector>

#include "lockstep/core/assets.hpp"
#include "lockstep/nn/net.hpp"

// Training a step that lockstep.export() captured from PyTorch.

namespace lockstep {

// The model of `--model FILE.lockstep`.
Architecture captured_architecture();

// The size of the file's example batch.
int64_t captured_grain(const std::string& path);

// The module's buffers that training does not change, and that no checkpoint has by name.
std::vector<NamedTensor> captured_buffers(const Assets& assets);

}  // namespace lockstep
