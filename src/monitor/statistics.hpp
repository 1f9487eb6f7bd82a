#pragma once

#include <span>
#include <utility>

// Reductions of a tensor on the host. They run on one thread, in an order fixed by its length.

namespace lockstep {

double sum_of_squares(std::span<const float> values);
double squared_distance(std::span<const float> a, std::span<const float> b);

// The two below take at least one value, and no NaN.

std::pair<float, float> min_and_max(std::span<const float> values);

// For an even count, the mean of the middle two. `scratch` must be as long as `values`.
double median_of(std::span<const float> values, std::span<float> scratch);

}  // namespace lockstep
