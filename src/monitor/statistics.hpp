#pragma once

#include <span>
#include <utility>

// Passes over a tensor on the host. They run on one thread, in an order that its length fixes.

namespace lockstep {

double sum_of_squares(std::span<const float> values);
double squared_distance(std::span<const float> a, std::span<const float> b);

// The two below take at least one value, and no NaN.

std::pair<float, float> least_and_greatest(std::span<const float> values);

// Of an even count, the mean of the middle two. `scratch` is as long as `values`.
double median_of(std::span<const float> values, std::span<float> scratch);

}  // namespace lockstep
