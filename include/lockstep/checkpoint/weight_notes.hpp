#pragma once

#include <map>
#include <string>

#include "lockstep/checkpoint/checkpoint.hpp"

// What weights need beyond their names and shapes: the run's tokenizer, and a few options.
// `export` writes these notes into the metadata of safetensors, and --init-from reads them.

namespace lockstep {

using WeightNotes = std::map<std::string, std::string>;

WeightNotes weight_notes(const RunRecord& record);

// Empty if the notes have no tokenizer. `origin` names their file in messages.
Assets noted_tokenizer(const WeightNotes& notes, const std::string& origin);

// Compares the noted options with the recipe's. Refuses another --heads, which changes the meaning
// of the weights, and returns warnings about options that only change the results.
std::vector<std::string> check_noted_options(const WeightNotes& notes, const Recipe& recipe,
                                             const std::string& origin);

}  // namespace lockstep
