#pragma once

#include "lockstep/nn/net.hpp"

namespace lockstep {

struct Latent {
  ValueId z;                // {images, D}
  ValueId log_determinant;  // {images, 1}, of the Jacobian from pixel levels to z
};

// A Real NVP flow (Dinh, Sohl-Dickstein and Bengio), from x {images, ...} in [0, 1).
Latent add_flow(Net& net, ValueId x);

}  // namespace lockstep
