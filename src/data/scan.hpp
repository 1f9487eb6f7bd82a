#pragma once

#include <string>

#include "data/source.hpp"

namespace lockstep::data {

// The result of the pass over a Source at start-up. It covers every target, and every input of a
// set of up to 2^26 values; of a larger set, that many values in 64 evenly spaced runs of rows.
struct Scan {
  int64_t classes = 0;
  std::string summary;
  std::string fingerprint;  // of the count, the shape, and the covered values as float32
};

// Refuses a bad target, and a covered input that cannot be decoded, is not finite, or does not fit
// the request's input_dtype.
Scan scan(const Source& source, const DataRequest& request);

}  // namespace lockstep::data
