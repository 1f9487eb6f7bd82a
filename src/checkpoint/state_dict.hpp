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

void copy_in(const TensorView& from, const TensorSpec& to, std::vector<float>& flat);

// As PyTorch's strict load_state_dict(), except that the tensors in `skipped` stay zero.
ModelState load_state_dict(const ModelSpec& spec, StateDict tensors,
                           const std::set<std::string>& skipped, Mismatches& mismatches);

std::string mismatch_advice(const Model& model);

// Does nothing if there are none.
void refuse_mismatches(const std::string& origin, const Mismatches& mismatches,
                       const std::string& advice);

void add_initial_slots(ModelState& state, const std::vector<SlotSpec>& slots);

}  // namespace lockstep
