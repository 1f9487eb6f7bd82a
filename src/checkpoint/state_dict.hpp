#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "lockstep/checkpoint/checkpoint.hpp"

// From named tensors to a model's flat state.

namespace lockstep {

using StateDict = std::map<std::string, TensorView>;

// One line for each tensor that does not fit the model, starting with its name. All are collected
// before refusing, so that one message shows everything to correct.
using Mismatches = std::vector<std::string>;

// As PyTorch's strict load_state_dict(), but for the tensors in `skipped`. It reads no values, and
// returns the tensors that fit.
StateDict match_state_dict(const ModelSpec& spec, StateDict tensors,
                           const std::set<std::string>& skipped, Mismatches& mismatches);

// The weights that `tensors` lacks are zero.
ModelState load_state_dict(const ModelSpec& spec, const StateDict& tensors);

std::string mismatch_advice(const Model& model);

// Does nothing if there are none.
void refuse_mismatches(const std::string& origin, const Mismatches& mismatches,
                       const std::string& advice);

}  // namespace lockstep
