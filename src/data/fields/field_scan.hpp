#pragma once

#include "data/fields/field_source.hpp"
#include "data/scan.hpp"

namespace lockstep::data {

// One pass at start-up over up to 2^26 values of each of match_fields()'s `fields`. It finds their
// ranges, and hashes them as the model gets them before --mean, --std and any crop.
Scan scan_fields(const FieldSource& source, const Schema& fields, const DataRequest& request);

}  // namespace lockstep::data
