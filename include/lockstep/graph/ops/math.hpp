#pragma once

#include <cmath>
#include <cstdint>

#include "lockstep/core/elementary.hpp"
#include "lockstep/core/portable.hpp"

// For float, these functions are plain arithmetic that vectorises, within a few units in the last
// place. Double is for the reference and for constants.

namespace lockstep {

// CUDA's functions are compiled into the kernels, and the GPU's fingerprint names the compiler.
#ifdef __CUDA_ARCH__
namespace math = std;
#else
namespace math = elementary;
#endif

LOCKSTEP_PORTABLE double exponential(double x) {
  return math::exp(x);
}

// exp(x) = 2^n exp(r), with |r| at most ln(2) / 2 and a Taylor polynomial for exp(r).
LOCKSTEP_PORTABLE float exponential(float x) {
  constexpr float shifter = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  x = x < -104.0F ? -104.0F : x;
  x = x > 89.0F ? 89.0F : x;
  const float shifted = x * 1.44269504F + shifter;
  const float n = shifted - shifter;
  const float r = (x - n * 0.693359375F) + n * 2.12194440e-4F;
  const float tail = 1 / 24.0F + r * (1 / 120.0F + r * (1 / 720.0F + r * (1 / 5040.0F)));
  const float power = 1 + (r + r * r * (0.5F + r * (1 / 6.0F + r * tail)));
  // In two halves, because 2^n alone may lie outside the range of float.
  const uint32_t biased = same_bits<uint32_t>(shifted) - same_bits<uint32_t>(shifter) + 254;
  return power * same_bits<float>(biased / 2 << 23) * same_bits<float>((biased - biased / 2) << 23);
}

template <class T>
LOCKSTEP_PORTABLE T logistic(T x) {
  return 1 / (1 + exponential(-x));
}

LOCKSTEP_PORTABLE double hyperbolic_tangent(double x) {
  return math::tanh(x);
}

LOCKSTEP_PORTABLE float hyperbolic_tangent(float x) {
  const float s = x * x;
  const float near_zero =
      x + x * s * (-1 / 3.0F + s * (2 / 15.0F + s * (-17 / 315.0F + s * (62 / 2835.0F))));
  const float further = 1 - 2 / (exponential(2 * x) + 1);
  return s < 0.0625F ? near_zero : further;
}

LOCKSTEP_PORTABLE double error_function(double x) {
  return math::erf(x);
}

// Its series near zero, and formula 7.1.26 of Abramowitz and Stegun elsewhere.
LOCKSTEP_PORTABLE float error_function(float x) {
  const float s = x * x;
  const float tail = -1 / 42.0F + s * (1 / 216.0F + s * (-1 / 1320.0F));
  const float near_zero = 1.12837917F * x * (1 + s * (-1 / 3.0F + s * (0.1F + s * tail)));
  const float t = 1 / (1 + 0.3275911F * std::fabs(x));
  const float high = 1.421413741F + t * (-1.453152027F + t * 1.061405429F);
  const float further = 1 - t * (0.254829592F + t * (-0.284496736F + t * high)) * exponential(-s);
  return s < 0.25F ? near_zero : (x < 0 ? -further : further);
}

}  // namespace lockstep
