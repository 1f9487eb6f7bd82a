#pragma once

#include <string>
#include <vector>

#include "lockstep/nn/net.hpp"

// The vector quantisation layer, after Simsso's entry to the robust vision challenge.

namespace lockstep {

std::vector<std::string> quantiser_options();
void resolve_quantiser(VisionRecipe& recipe);

// Splits each pixel's channels of x {N, C, H, W} into vectors, and replaces each by its nearest
// code. The gradient passes straight through to x; the layer's own losses train only the codebook.
ValueId add_quantiser(Net& net, ValueId x);

}  // namespace lockstep
