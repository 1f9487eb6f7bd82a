#pragma once

#include <string>

#include "data/source.hpp"

namespace lockstep::data {

// One pass at start-up. It covers every target, and every input of up to 2^26 values in all; of a
// larger input, that many values in 64 evenly spaced runs of rows.
struct Scan {
  Schema schema;  // the source's fields, with their ranges, divisors and void label
  int64_t classes = 0;
  std::string summary;
  std::string fingerprint;  // of the count, the shape, and the covered values as float32
  bool covers_all = true;
  std::vector<int64_t> class_counts;  // if the request asks for them
};

// Refuses a bad target, and a covered input that cannot be decoded, is not finite, or is no int32
// where the model takes integers. Dataset::read() checks uint8's range. `cuts_masks` if the
// targets are image files that a crop may cut anywhere.
Scan scan(const Source& source, const DataRequest& request, bool cuts_masks = false);

// Returns `work`'s scan of the files, unless a SharedWork has what that adds to `fields`.
Scan scan_once(const std::vector<std::string>& paths, const DataRequest& request, Schema fields,
               const std::function<Scan()>& work);

// Calls visit(first, count) for chunks of the rows that the pass covers, and returns their number.
int64_t visit_covered_rows(int64_t samples, int64_t row_values,
                           const std::function<void(int64_t, int64_t)>& visit);

// The stored values of a field, as scan() found them.
struct StoredRange {
  double low = 0;
  double high = 0;
  double second_highest = 0;  // for labels: the highest of the others, or `high` if there is none
};

// scaling.cpp: decides what a field's numbers mean, and completes `field`. The options come first,
// then the run's schema, then the data. Two sensible readings are refused. `place` is for messages.
void choose_divisor(Field& field, const StoredRange& range, const Field& samples,
                    const DataRequest& request, const std::string& place);
void choose_void_label(Field& field, const StoredRange& range, const DataRequest& request,
                       const std::string& place);

}  // namespace lockstep::data
