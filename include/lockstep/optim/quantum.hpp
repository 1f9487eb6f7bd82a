#pragma once

#include <cstdint>

namespace lockstep {

// How a tensor's quantum follows the magnitude of its gradients. Every input is the same on all
// layouts, so every quantum is too. `largest` is the largest element of any grain's gradient in one
// step. The figures in the comments are for the default of 40 bits.
class QuantumRule {
 public:
  QuantumRule(int64_t quantum_bits, int64_t grains);

  // A power of two, 40 bits below the magnitude.
  double quantum_for(double magnitude) const;

  // Whether `largest` neither overflows the integers nor is left with under 16 bits.
  bool fits(double largest, double quantum) const;

  // The magnitude for the next step. It is 0 while every gradient has been 0.
  double next_magnitude(double magnitude, double largest) const;

 private:
  int integer_bits_;  // a grain's gradient must stay below 2^this quanta
  int bits_;
};

}  // namespace lockstep
