#pragma once

// The monitor's statistics of a tensor, and the host's code for them. That code runs on one thread,
// in an order fixed by the tensor's length.

#include <cstdint>
#include <span>
#include <vector>

namespace lockstep {

// All are exact, and all are meaningless if a value is NaN.
struct OrderStatistics {
  float least = 0;
  double median = 0;  // for an even count, the mean of the middle two
  float greatest = 0;
  std::vector<int64_t> above;  // for each threshold, the number of values above it
};

// What to report of one parameter, beyond the figures that all get.
struct StatisticsRequest {
  std::vector<double> thresholds;
  bool wants_values = false;  // a GPU has to download them, so this is for small tensors
};

struct ParameterStatistics {
  double squares_before = 0;    // the sum over the weights before the step
  double squared_change = 0;    // NaN if a weight is
  double gradient_squares = 0;  // of the gradient from the last finish()
  OrderStatistics order;        // of the weights after the step
  std::vector<float> values;    // those weights, if they were requested
};

double sum_of_squares(std::span<const float> values);
double squared_distance(std::span<const float> a, std::span<const float> b);

// Takes at least one value, and no NaN. `scratch` must be as long as `values`.
OrderStatistics order_statistics(std::span<const float> values, std::span<const double> thresholds,
                                 std::span<float> scratch);

// Fills in the order and the values, where `statistics` has its sums.
void describe_values(ParameterStatistics& statistics, std::span<const float> weights,
                     const StatisticsRequest& request, std::span<float> scratch);

}  // namespace lockstep
