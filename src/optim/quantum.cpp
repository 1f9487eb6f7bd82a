#include "lockstep/optim/quantum.hpp"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "lockstep/core/elementary.hpp"

namespace lockstep {
namespace {

constexpr int min_headroom_bits = 8;
// Every sum is then 0 or a normal float; many processors are slow on denormals.
constexpr double min_quantum = FLT_MIN;
constexpr double fall_rate = 1.0 / 16;

// to_quanta() takes 51 bits, and the sum of all grains must stay below 2^63.
int integer_bits_for(int64_t grains) {
  return std::min(51, 63 - static_cast<int>(std::bit_width(static_cast<uint64_t>(grains))));
}

}  // namespace

QuantumRule::QuantumRule(int64_t quantum_bits, int64_t grains)
    : integer_bits_(integer_bits_for(grains)),
      bits_(std::min(static_cast<int>(quantum_bits), integer_bits_ - min_headroom_bits)) {}

double QuantumRule::quantum_for(double magnitude) const {
  return std::max(std::ldexp(1.0, std::ilogb(magnitude) + 1 - bits_), min_quantum);
}

bool QuantumRule::fits(double largest, double quantum) const {
  const int min_bits = bits_ * 2 / 5;
  const bool is_precise =
      largest == 0 || largest >= std::ldexp(quantum, min_bits) || quantum == min_quantum;
  return is_precise && largest < std::ldexp(quantum, integer_bits_);
}

// A rise is followed at once. A fall is followed by a part of its bits in each step, and only to 8
// bits above the gradients, because a hard batch can undo it at any time.
double QuantumRule::next_magnitude(double magnitude, double largest) const {
  const double ceiling = std::ldexp(largest, bits_ / 5);
  if (largest == 0 || magnitude <= ceiling) {
    return std::max(magnitude, largest);
  }
  return magnitude * elementary::pow(ceiling / magnitude, fall_rate);
}

}  // namespace lockstep
