#pragma once

#include <map>
#include <string>
#include <vector>

#include "lockstep/core/tensor.hpp"

namespace lockstep {

// By content, not by name.
bool is_safetensors(const std::string& path);

// Floating-point tensors of every width come back as f32, integer ones as i64.
std::vector<NamedTensor> read_safetensors(const std::string& path);

// Entries that are not text are left out.
std::map<std::string, std::string> read_safetensors_metadata(const std::string& path);

// Atomic: the file appears only when it is complete.
void write_safetensors(const std::string& path, const std::vector<TensorView>& tensors,
                       const std::map<std::string, std::string>& metadata);

}  // namespace lockstep
