#include "backend/reducer.hpp"

#include <cmath>
#include <numeric>

#include "lockstep/backend/sums.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep {

Reducer::Reducer(const ModelSpec& spec, const StateLayout& layout, World& world,
                 ReducerBackend& backend, const std::vector<Range>& buckets)
    : spec_(spec),
      layout_(layout),
      world_(world),
      backend_(backend),
      buckets_(buckets.empty() ? buckets_of(spec, layout.sharding(), world.size()) : buckets),
      gradient_squares_(spec.parameters.size()) {
  if (!layout.is_sharded()) {
    buckets_.front().count = backend.summed().end() - buckets_.front().first;
  }
}

void Reducer::begin(const StepConstants& constants) {
  sums_gradients_ = constants.sums_gradients;
  digests_ = constants.digests;
  rounds_left_ = has_rounds() && !digests_ ? constants.grains_per_rank : 0;
  bucket_ = sums_gradients_ && !has_rounds() && !digests_ ? 0 : buckets_.size();
}

void Reducer::begin_round(const BucketPlan& plan, std::byte* arena) {
  if (!digests_ && rounds_left_-- == 0) {
    fail("a rank has more grains than its pass announced; this is a bug");
  }
  windows_.assign(buckets_.size(), nullptr);
  for (size_t bucket = 0; bucket < plan.windows.size(); ++bucket) {
    if (const BucketPlan::Window& window = plan.windows[bucket]; window.bytes > 0) {
      windows_[bucket] = reinterpret_cast<uint64_t*>(arena + window.offset);
    }
  }
  bucket_ = 0;
}

void Reducer::advance(size_t complete_buckets) {
  while (bucket_ < complete_buckets && (collectives_ == 0 || backend_.is_ready())) {
    const Range bucket = buckets_[bucket_];
    if (collectives_ == 0) {
      bucket_clock_.lap();
    }
    if (layout_.is_sharded() ? continue_sharded_bucket(bucket) : continue_whole_bucket(bucket)) {
      ++collectives_;
    } else {
      seconds_in_flight_ += world_.size() > 1 ? bucket_clock_.seconds() : 0;
      collectives_ = 0;
      ++bucket_;
    }
  }
}

bool Reducer::continue_whole_bucket(Range bucket) {
  if (collectives_ == 0) {
    backend_.reduce_scatter(bucket);
  } else if (collectives_ == 1) {
    const Range shard = even_range(bucket.count, world_.size(), world_.rank());
    backend_.convert({bucket.first + shard.first, shard.count});
    backend_.all_gather(bucket);
  }
  return collectives_ < 2;
}

// What this rank has for a range of the present bucket; null for nothing.
uint64_t* Reducer::terms_of(Range range) const {
  if (!has_rounds()) {
    return backend_.quanta() + range.first;
  }
  uint64_t* window = windows_[bucket_];
  return window == nullptr ? nullptr : window + (range.first - buckets_[bucket_].first);
}

bool Reducer::continue_sharded_bucket(Range bucket) {
  if (digests_) {
    if (uint64_t* terms = terms_of(bucket)) {
      backend_.add_to_digest(terms, bucket);
    }
    return false;
  }
  const std::vector<StateLayout::Part> parts = layout_.parts(StateArray::parameters, bucket);
  if (collectives_ == parts.size()) {
    return false;
  }
  const auto [range, owner] = parts[collectives_];
  uint64_t* words = terms_of(range);
  if (has_rounds() && owner == world_.rank()) {
    uint64_t* sums = backend_.quanta() + (range.first - backend_.summed().first);
    if (words != nullptr) {
      backend_.add(sums, words, range.count);
    }
    words = sums;
  }
  backend_.reduce(words != nullptr ? words : backend_.zeros(range.count), range.count, owner);
  return true;
}

void Reducer::drain(size_t complete_buckets) {
  const auto are_reduced = [&] {
    advance(complete_buckets);
    return bucket_ >= complete_buckets;
  };
  world_.wait_until(are_reduced, "the sum of the gradients");
}

void Reducer::finish() {
  drain(buckets_.size());
  while (rounds_left_ > 0) {
    begin_round({}, nullptr);
    drain(buckets_.size());
  }
  if (digests_) {
    if (!has_rounds()) {
      backend_.add_to_digest(backend_.quanta(), {0, spec_.parameter_floats});
    }
    backend_.add_to_digest(backend_.totals(), {spec_.parameter_floats, spec_.totals * total_words});
    return;
  }
  backend_.all_reduce_totals();
  if (sums_gradients_ && !spec_.parameters.empty()) {
    backend_.all_reduce_largest();
  }
}

StepSums Reducer::results() {
  const bool has_gradient = sums_gradients_ && !digests_ && !spec_.parameters.empty();
  if (has_gradient) {
    backend_.sum_squares();
  }
  const auto [totals, largest, squares, digest] = backend_.fetch();
  StepSums sums = {.digest = digest};
  for (int64_t total = 0; total < spec_.reported_totals; ++total) {
    sums.totals.push_back(read_total(totals, total));
  }
  for (const uint32_t bits : std::span(largest, spec_.parameters.size())) {
    sums.largest.push_back(same_bits<float>(bits));
  }
  if (has_gradient) {
    gradient_squares_.assign(squares, squares + spec_.parameters.size());
    // Floating-point addition is not associative, so the tensors are always added first to last.
    sums.gradient_norm =
        std::sqrt(std::accumulate(gradient_squares_.begin(), gradient_squares_.end(), 0.0));
  }
  return sums;
}

}  // namespace lockstep
