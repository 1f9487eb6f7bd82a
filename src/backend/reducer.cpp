#include "backend/reducer.hpp"

#include <cmath>
#include <numeric>

#include "lockstep/backend/sums.hpp"

namespace lockstep {

Reducer::Reducer(const ModelSpec& spec, World& world, ReducerBackend& backend,
                 const std::vector<Range>& buckets)
    : spec_(spec),
      world_(world),
      backend_(backend),
      buckets_(buckets.empty() ? gradient_buckets(spec.parameter_floats, world.size()) : buckets) {
  buckets_.front().count = backend.array_length() - buckets_.front().first;
}

std::vector<size_t> Reducer::bucket_ends(const Schedule& schedule) const {
  std::vector<size_t> ends(buckets_.size());
  for (size_t at = 0; at < schedule.instructions.size(); ++at) {
    for (const int index : accumulated_parameters(schedule.instructions[at])) {
      const TensorSpec& parameter = spec_.parameters.at(index);
      for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
        if (parameter.offset + parameter.size() > buckets_[bucket].first) {
          ends[bucket] = at + 1;
        }
      }
    }
  }
  return ends;
}

void Reducer::begin(const StepConstants& constants) {
  has_gradient_ = constants.sums_gradients && !spec_.parameters.empty();
  bucket_ = constants.sums_gradients ? 0 : buckets_.size();
}

void Reducer::advance(size_t complete_buckets) {
  while (bucket_ < complete_buckets && (phase_ == Phase::idle || backend_.is_ready())) {
    const Range bucket = buckets_[bucket_];
    if (phase_ == Phase::idle) {
      bucket_clock_.lap();
      backend_.reduce_scatter(bucket);
      phase_ = Phase::reduce_scatter;
    } else if (phase_ == Phase::reduce_scatter) {
      const Range shard = even_range(bucket.count, world_.size(), world_.rank());
      backend_.convert({bucket.first + shard.first, shard.count});
      backend_.all_gather(bucket);
      phase_ = Phase::all_gather;
    } else {
      seconds_in_flight_ += world_.size() > 1 ? bucket_clock_.seconds() : 0;
      phase_ = Phase::idle;
      ++bucket_;
    }
  }
}

void Reducer::finish() {
  const auto all_reduced = [&] {
    advance(buckets_.size());
    return bucket_ == buckets_.size();
  };
  world_.wait_until(all_reduced, "the sum of the gradients");
  backend_.all_reduce_totals();
  if (has_gradient_) {
    backend_.all_reduce_largest();
  }
}

StepSums Reducer::results() {
  if (has_gradient_) {
    backend_.sum_squares();
  }
  const auto [totals, largest, squares] = backend_.fetch();
  StepSums sums;
  for (int64_t total = 0; total < spec_.reported_totals; ++total) {
    sums.totals.push_back(read_total(totals, total));
  }
  for (const uint32_t bits : std::span(largest, spec_.parameters.size())) {
    sums.largest.push_back(same_bits<float>(bits));
  }
  // Floating-point addition is not associative, so the chunks are always added first to last.
  sums.gradient_norm =
      has_gradient_ ? std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0)) : 0;
  return sums;
}

}  // namespace lockstep
