#include "backend/buckets.hpp"

#include <algorithm>
#include <numeric>

namespace lockstep {
namespace {

constexpr int64_t word_bytes = sizeof(uint64_t);

size_t bucket_holding(std::span<const Range> buckets, int64_t element) {
  return std::ranges::lower_bound(buckets, element, std::greater(), &Range::first) -
         buckets.begin();
}

void place_windows(const ModelSpec& spec, std::span<const Range> buckets, Schedule& schedule,
                   BucketPlan& plan) {
  plan.windows.resize(buckets.size());
  for (size_t at = schedule.instructions.size(); at-- > 0;) {
    for (const int index : accumulated_parameters(schedule.instructions[at])) {
      const size_t bucket = bucket_holding(buckets, spec.parameters[index].offset);
      plan.windows[bucket] = {0, buckets[bucket].count * word_bytes, at};
    }
  }
  std::vector<size_t> by_size(buckets.size());
  std::iota(by_size.begin(), by_size.end(), 0);
  std::ranges::stable_sort(by_size, std::greater(), [&](size_t i) { return buckets[i].count; });
  for (const size_t bucket : by_size) {
    if (BucketPlan::Window& window = plan.windows[bucket]; window.bytes > 0) {
      // The last bucket's instructions include those after its end.
      const size_t end =
          bucket + 2 < buckets.size() ? plan.ends[bucket + 1] : schedule.instructions.size();
      window.offset = schedule.place(
          {window.bytes, static_cast<int>(window.first_instruction), static_cast<int>(end) - 1});
    }
  }
  for (const TensorSpec& parameter : spec.parameters) {
    const size_t bucket = bucket_holding(buckets, parameter.offset);
    plan.window_origins.push_back(plan.windows[bucket].offset - buckets[bucket].first * word_bytes);
  }
}

}  // namespace

std::vector<Range> buckets_of(const ModelSpec& spec, Sharding sharding, int64_t ranks) {
  if (sharding == Sharding::none) {
    return gradient_buckets(spec.parameter_floats, ranks);
  }
  // Two windows are open at a time, so a bucket takes no tensor that would make it larger than
  // this.
  const int64_t wanted = std::min(spec.parameter_floats / 8, StateLayout::Part::max_floats);
  std::vector<Range> buckets = {{spec.parameter_floats, 0}};
  for (auto tensor = spec.parameters.rbegin(); tensor != spec.parameters.rend(); ++tensor) {
    if (buckets.back().count > 0 && buckets.back().end() - tensor->offset > wanted) {
      buckets.push_back({buckets.back().first, 0});
    }
    buckets.back() = {tensor->offset, buckets.back().end() - tensor->offset};
  }
  return buckets;
}

size_t BucketPlan::complete_after(size_t instruction) const {
  return std::ranges::upper_bound(ends, instruction + 1) - ends.begin();
}

std::vector<BucketPlan::Window> BucketPlan::opening_at(size_t instruction) const {
  std::vector<Window> opening;
  std::ranges::copy_if(windows, std::back_inserter(opening), [&](const Window& window) {
    return window.bytes > 0 && window.first_instruction == instruction;
  });
  return opening;
}

BucketPlan plan_buckets(const ModelSpec& spec, Sharding sharding, std::span<const Range> buckets,
                        Schedule& schedule) {
  BucketPlan plan = {std::vector<size_t>(buckets.size())};
  for (size_t at = 0; at < schedule.instructions.size(); ++at) {
    for (const int index : accumulated_parameters(schedule.instructions[at])) {
      const TensorSpec& parameter = spec.parameters.at(index);
      const size_t first = bucket_holding(buckets, parameter.offset + parameter.size() - 1);
      std::fill(plan.ends.begin() + static_cast<int64_t>(first), plan.ends.end(), at + 1);
    }
  }
  if (sharding == Sharding::full) {
    place_windows(spec, buckets, schedule, plan);
  }
  return plan;
}

}  // namespace lockstep
