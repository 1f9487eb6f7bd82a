#pragma once

#include "lockstep/core/shape.hpp"

namespace lockstep {

// With one channel or one pixel, the two memory orders of {N, C, H, W} are the same bytes.
inline bool orders_coincide(const Shape& shape) {
  return shape[1] == 1 || shape[2] * shape[3] == 1;
}

}  // namespace lockstep
