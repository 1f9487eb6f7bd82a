#pragma once

#include <span>
#include <utility>
#include <vector>

#include "data/fields/field_source.hpp"

// From the stored shapes and types to those of the model's example batch.

namespace lockstep::data {

// The fields that the request reads, with their stored types, their divisors, and their shapes
// before any crop. Refuses an array whose shape or meaning differs from the example's. `augmented`
// names the fields that --crop-size applies to.
Schema match_fields(const FieldSource& source, const Names& augmented, const DataRequest& request);

// The lowest and the highest value of an integer or Boolean type, within int64.
std::pair<int64_t, int64_t> integer_limits(DType dtype);

// The rows of an integer or Boolean field as `wanted.dtype`. Refuses a value that the example's
// type cannot hold, naming its row.
std::vector<std::byte> read_integer_field(const FieldSource& source, size_t index,
                                          const Field& wanted, std::span<const int64_t> rows);

// Values that are known to fit, as `dtype`.
std::vector<std::byte> integers_as(DType dtype, std::span<const int64_t> values);

}  // namespace lockstep::data
