#pragma once

#include <vector>

#include "data/order.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/grain.hpp"

namespace lockstep::data {

// The rows of a set that a grain holds. The other arguments are those of EpochOrder.
inline std::vector<int64_t> grain_rows(const GrainSpan& span, bool shuffles, int64_t samples,
                                       int64_t sample_values, uint64_t seed) {
  if (span.first < 0 || span.samples < 0 || span.first + span.samples > samples) {
    fail("{} samples from place {} were asked of an epoch of {}", span.samples, span.first,
         samples);
  }
  const EpochOrder order(samples, sample_values, seed, span.epoch);
  std::vector<int64_t> rows(span.samples);
  for (int64_t i = 0; i < span.samples; ++i) {
    rows[i] = shuffles ? order.row(span.first + i) : span.first + i;
  }
  return rows;
}

}  // namespace lockstep::data
