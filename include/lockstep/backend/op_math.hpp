#pragma once

#include <cmath>

#include "lockstep/core/random.hpp"

// Per-element maths of the larger ops, shared by the back ends.

namespace lockstep {

// Element e of the sample at `position` takes word e % 4 of
// random_words(key, step, position, e / 4), with e counted in row-major order.
LOCKSTEP_PORTABLE float dropout_factor(uint32_t word, float probability) {
  return unit_float(word) < probability ? 0.0F : 1.0F / (1.0F - probability);
}

// Whether a later element of a max pool's window replaces the best so far.
template <class T>
LOCKSTEP_PORTABLE bool beats(T candidate, T best) {
  return !(candidate <= best) && !std::isnan(best);
}

LOCKSTEP_PORTABLE float inverse_deviation(float variance, float epsilon) {
  return 1.0F / std::sqrt(variance + epsilon);
}

// With scale = weight * inverse_deviation. The backward pass calls it too, so that both passes
// agree on a fused ReLU's mask.
LOCKSTEP_PORTABLE float normalised(float x, float mean, float scale, float bias) {
  return (x - mean) * scale + bias;
}

}  // namespace lockstep
