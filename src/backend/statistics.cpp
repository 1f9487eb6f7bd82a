#include "lockstep/backend/statistics.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

namespace lockstep {
namespace {

constexpr size_t statistic_lanes = 32;

// Calls visit(lane, index) in rounds of a fixed length, which compilers vectorise.
template <class Visit>
void for_each_in_lanes(size_t count, Visit visit) {
  size_t first = 0;
  for (; first + statistic_lanes <= count; first += statistic_lanes) {
#pragma GCC unroll 1
    for (size_t lane = 0; lane < statistic_lanes; ++lane) {
      visit(lane, first + lane);
    }
  }
  for (; first < count; ++first) {
    visit(0, first);
  }
}

template <class Number, class Term>
double sum_of_squared_as(size_t count, Term term) {
  constexpr size_t block = 4096;  // short enough for fp32 to keep 6 digits
  double sum = 0;
  for (size_t first = 0; first < count; first += block) {
    Number sums[statistic_lanes] = {};
    for_each_in_lanes(std::min(block, count - first), [&](size_t lane, size_t at) {
      const Number value = term(first + at);
      sums[lane] += value * value;
    });
    sum = std::accumulate(sums, sums + statistic_lanes, sum);
  }
  return sum;
}

// Sums in float for speed, and again in double if the squares underflow or overflow.
template <class Term>
double sum_of_squared(size_t count, Term term) {
  const double sum = sum_of_squared_as<float>(count, term);
  return sum > 1e-20 && std::isfinite(sum) ? sum : sum_of_squared_as<double>(count, term);
}

// From a sample, two bounds that very likely enclose the values of rank `low` to `high`.
std::pair<float, float> sampled_bounds(std::span<const float> values, size_t low, size_t high) {
  constexpr size_t drawn = 1024;
  constexpr size_t margin = 56;  // 3.5 standard deviations of the sample median's rank
  std::vector<float> sample(drawn);
  // A large prime stride shares no period with the tensor's rows.
  for (size_t i = 0; i < drawn; ++i) {
    sample[i] = values[i * 2'654'435'761U % values.size()];
  }
  const size_t first = std::max(low * drawn / values.size(), margin) - margin;
  const size_t last = std::min(high * drawn / values.size() + margin, drawn - 1);
  std::nth_element(sample.begin(), sample.begin() + first, sample.end());
  const float lowest = sample[first];
  std::nth_element(sample.begin() + first, sample.begin() + last, sample.end());
  return {lowest, sample[last]};
}

// Packs 64 bytes of 0 or 1 into bits. The product gathers eight bytes' low bits in its top byte.
uint64_t marks_as_bits(const uint8_t* marks) {
  static_assert(std::endian::native == std::endian::little);
  uint64_t bits = 0;
#pragma GCC unroll 8
  for (int first = 0; first < 64; first += 8) {
    uint64_t eight = 0;
    std::memcpy(&eight, marks + first, sizeof eight);
    bits |= (eight * 0x0102'0408'1020'4080U >> 56) << first;
  }
  return bits;
}

// Copies the values within the bounds to `kept`, which may alias `values`. Returns how many lie
// below, and how many were kept. Each block is marked first, because that loop vectorises.
std::pair<size_t, size_t> keep_within(std::span<const float> values, float lowest, float highest,
                                      float* kept) {
  constexpr size_t block = 64;
  size_t below = 0;
  size_t count = 0;
  for (size_t first = 0; first < values.size(); first += block) {
    const float* part = values.data() + first;
    float padded[block];
    if (values.size() - first < block) {
      std::ranges::fill(padded, NAN);  // neither below nor within
      std::ranges::copy(values.subspan(first), padded);
      part = padded;
    }
    uint8_t marks[block];
    int32_t lower = 0;
    for (size_t i = 0; i < block; ++i) {
      lower += part[i] < lowest ? 1 : 0;
      marks[i] = static_cast<int>(part[i] >= lowest) & static_cast<int>(part[i] <= highest);
    }
    below += lower;
    for (uint64_t bits = marks_as_bits(marks); bits != 0; bits &= bits - 1) {
      kept[count++] = part[std::countr_zero(bits)];
    }
  }
  return {below, count};
}

// The mean of the values of rank `low` and `high`, which are equal or adjacent.
double select_middle(std::span<float> values, size_t low, size_t high) {
  std::nth_element(values.begin(), values.begin() + low, values.end());
  const double upper = std::ranges::min(values.subspan(high));
  return (values[low] + upper) / 2 + 0.0;  // the sort may pick either zero; this gives +0
}

std::pair<float, float> min_and_max(std::span<const float> values) {
  float lowest[statistic_lanes];
  float highest[statistic_lanes];
  std::ranges::fill(lowest, values[0]);
  std::ranges::fill(highest, values[0]);
  for_each_in_lanes(values.size(), [&](size_t lane, size_t at) {
    lowest[lane] = values[at] < lowest[lane] ? values[at] : lowest[lane];
    highest[lane] = values[at] > highest[lane] ? values[at] : highest[lane];
  });
  return {std::ranges::min(lowest), std::ranges::max(highest)};
}

// As Floyd and Rivest's selection: each round keeps the ninth of the values around a sample's
// median. The result is exact, because a round that misses the median falls back to all values.
double median_of(std::span<const float> values, std::span<float> scratch) {
  constexpr size_t few = 4096;
  const size_t low = (values.size() - 1) / 2;
  const size_t high = values.size() / 2;
  std::span<const float> left = values;
  size_t passed = 0;  // the number of discarded values below `left`
  while (left.size() > few) {
    const auto [lowest, highest] = sampled_bounds(left, low - passed, high - passed);
    const auto [below, count] = keep_within(left, lowest, highest, scratch.data());
    passed += below;
    if (passed > low || passed + count <= high) {
      left = values;
      passed = 0;
      break;
    }
    const bool has_many_ties = count > left.size() / 2;
    left = scratch.first(count);
    if (has_many_ties) {
      break;
    }
  }
  if (left.data() == values.data()) {
    std::ranges::copy(values, scratch.begin());
  }
  return select_middle(scratch.first(left.size()), low - passed, high - passed);
}

}  // namespace

double sum_of_squares(std::span<const float> values) {
  return sum_of_squared(values.size(), [=](size_t at) { return values[at]; });
}

double squared_distance(std::span<const float> a, std::span<const float> b) {
  return sum_of_squared(a.size(), [=](size_t at) { return a[at] - b[at]; });
}

OrderStatistics order_statistics(std::span<const float> values, std::span<const double> thresholds,
                                 std::span<float> scratch) {
  const auto [least, greatest] = min_and_max(values);
  OrderStatistics order = {least, median_of(values, scratch), greatest};
  for (const double threshold : thresholds) {
    const auto is_above = [threshold](double value) { return value > threshold; };
    order.above.push_back(std::ranges::count_if(values, is_above));
  }
  return order;
}

void describe_values(ParameterStatistics& statistics, std::span<const float> weights,
                     const StatisticsRequest& request, std::span<float> scratch) {
  if (!std::isnan(statistics.squared_change)) {
    statistics.order = order_statistics(weights, request.thresholds, scratch);
  }
  if (request.wants_values) {
    statistics.values.assign(weights.begin(), weights.end());
  }
}

}  // namespace lockstep
