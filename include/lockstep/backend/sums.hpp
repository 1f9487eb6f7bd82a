#pragma once

#include <cstdint>

#include "lockstep/core/portable.hpp"
#include "lockstep/graph/model_spec.hpp"

// The order-independent sums. Each term is turned into integers by itself, and integer addition is
// associative, so neither the order of the terms nor their split among workers changes a bit.
// Words are unsigned because a step that overflows must wrap around; it is then repeated.

namespace lockstep {

// ---- Gradients: one word for each parameter, counting quanta.

// The nearest count of quanta, for fewer than 2^51. Adding 1.5 * 2^52 leaves it in the low bits.
LOCKSTEP_PORTABLE uint64_t to_quanta(float value, double inverse_quantum) {
  constexpr double shift = 0x1.8p52;
  return same_bits<uint64_t>(value * inverse_quantum + shift) - same_bits<uint64_t>(shift);
}

LOCKSTEP_PORTABLE float from_quanta(uint64_t quanta, double quantum) {
  return static_cast<float>(static_cast<double>(static_cast<int64_t>(quanta)) * quantum);
}

// As integers, these bits order like the magnitudes, with Inf and then NaN on top. Their maximum
// reveals values that the conversion to quanta cannot represent.
LOCKSTEP_PORTABLE uint32_t magnitude_bits(float value) {
  return same_bits<uint32_t>(value) & 0x7fffffffU;
}

// A digest of words is the sum of these. The factor is odd, so any error in one word changes it;
// and the digest of several grains is the sum of theirs.
LOCKSTEP_PORTABLE uint64_t digest_term(int64_t index, uint64_t word) {
  const uint64_t spread = static_cast<uint64_t>(index + 1) * 0x9e3779b97f4a7c15U;
  return word * ((spread ^ (spread >> 29)) | 1);
}

// ---- Totals: the loss, metrics and statistics. Ten words hold 32 bits of a term each, from
// 2^-160 up, so every finite float fits and there is no range to choose. A total takes 2^31 terms.

inline constexpr int total_words = 10;

// `add(word, amount)` adds to a word of the array of all totals, atomically where workers share it.
template <class AddWord>
LOCKSTEP_PORTABLE void add_to_total(int64_t total, double value, AddWord add) {
  constexpr int lowest_exponent = -160;
  constexpr uint64_t low_half = 0xffffffffU;
  const auto bits = same_bits<uint64_t>(value);
  uint64_t mantissa = (bits & ((1ULL << 52) - 1)) | (1ULL << 52);
  int shift = static_cast<int>((bits >> 52) & 0x7ff) - 1075 - lowest_exponent;
  if (shift <= -53) {
    return;
  }
  if (shift >= 32 * (total_words - 2)) {
    add(not_finite_total * total_words - lowest_exponent / 32, uint64_t{1});
    return;
  }
  if (shift < 0) {
    mantissa >>= -shift;
    shift = 0;
  }
  const uint64_t sign = (bits >> 63) != 0 ? ~uint64_t{0} : 1;
  const uint64_t upper = mantissa >> (32 - shift % 32);
  const int64_t word = total * total_words + shift / 32;
  add(word, sign * ((mantissa << (shift % 32)) & low_half));
  add(word + 1, sign * (upper & low_half));
  add(word + 2, sign * (upper >> 32));
}

LOCKSTEP_PORTABLE double read_total(const uint64_t* words, int64_t total) {
  double value = 0;
  double unit = 0x1p-160;
  for (int i = 0; i < total_words; ++i) {
    value += static_cast<double>(static_cast<int64_t>(words[total * total_words + i])) * unit;
    unit *= 0x1p32;
  }
  return value;
}

// ---- Batch-norm statistics: the count, then each channel's sum and its sum of squares.

template <class AddWord>
LOCKSTEP_PORTABLE void add_moments(int64_t first_total, int64_t count, int64_t channel, float mean,
                                   float variance, AddWord add) {
  const auto weight = static_cast<double>(count);
  if (channel == 0) {
    add_to_total(first_total, weight, add);
  }
  add_to_total(first_total + 1 + 2 * channel, weight * mean, add);
  add_to_total(first_total + 2 + 2 * channel,
               weight * (variance + static_cast<double>(mean) * mean), add);
}

// Moves one channel towards the mean and the unbiased variance of the whole global batch.
LOCKSTEP_PORTABLE void move_running_moments(const RunningMoments& moments, int64_t channel,
                                            const uint64_t* words, float* buffers) {
  const double count = read_total(words, moments.first_total);
  const double mean = read_total(words, moments.first_total + 1 + 2 * channel) / count;
  const double square = read_total(words, moments.first_total + 2 + 2 * channel) / count;
  const double biased = square > mean * mean ? square - mean * mean : 0;
  const double variance = count > 1 ? biased * count / (count - 1) : biased;
  float& running_mean = buffers[moments.mean_offset + channel];
  float& running_variance = buffers[moments.variance_offset + channel];
  const double kept = 1 - moments.momentum;
  running_mean = static_cast<float>(kept * running_mean + moments.momentum * mean);
  running_variance = static_cast<float>(kept * running_variance + moments.momentum * variance);
}

// Calls visit(running statistic, its average) for one channel's mean and variance.
template <class Visit>
LOCKSTEP_PORTABLE void visit_averaged_moments(const RunningMoments& moments, int64_t channel,
                                              float* buffers, float* average, Visit visit) {
  visit(buffers[moments.mean_offset + channel], average[moments.average_offset + channel]);
  visit(buffers[moments.variance_offset + channel],
        average[moments.average_offset + moments.channels + channel]);
}

}  // namespace lockstep
