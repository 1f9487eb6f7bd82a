#pragma once

#include <string>
#include <vector>

#include "lockstep/nn/net.hpp"

// The vector quantisation layer, after Simsso's entry to the robust vision challenge.

namespace lockstep {

std::vector<std::string> quantiser_options();
void resolve_quantiser(VisionRecipe& recipe);

// Cuts each position's channels of x {N, C, H, W} into pieces, and gives the nearest code for each.
// The gradient passes to x unchanged; the layer's own losses move only the codebook.
ValueId add_quantiser(Net& net, ValueId x);

// In quantiser_replacement.cpp. The grains' outputs are their pieces {M, D} and distances {M, 2},
// and the codes' usage counts start at the total `first_usage`.
Revision code_replacement(const Recipe& recipe, const std::string& codebook, int64_t first_usage);

}  // namespace lockstep
