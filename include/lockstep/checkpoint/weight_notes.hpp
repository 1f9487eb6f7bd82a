#pragma once

#include <map>
#include <string>

#include "lockstep/checkpoint/checkpoint.hpp"

// What the names and shapes of a run's tensors do not tell: its tokenizer, and some options.
// `export` writes these notes into the metadata of safetensors, and --init-from reads them.

namespace lockstep {

using WeightNotes = std::map<std::string, std::string>;

WeightNotes weight_notes(const RunRecord& record);

// Empty if the notes have none. `origin` is their file.
Assets noted_tokenizer(const WeightNotes& notes, const std::string& origin);

// Refuses a recipe under which the weights would mean something else, and returns warnings about
// one under which they only give other values.
std::vector<std::string> check_noted_options(const WeightNotes& notes, const Recipe& recipe,
                                             const std::string& origin);

}  // namespace lockstep
