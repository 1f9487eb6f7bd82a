#include "backend/cpu/exchange.hpp"

#include <algorithm>

namespace lockstep::cpu {

Exchange::Exchange(World& world, Accumulator& accumulator, int64_t floats)
    : world_(world), accumulator_(accumulator) {
  if (world.size() > 1) {
    buckets_ = gradient_buckets(floats, world.size());
    buckets_.front().count = floats - buckets_.front().first;  // the ring needs no padding
  }
  bucket_ = buckets_.size();
}

void Exchange::begin(const StepConstants& constants) {
  bucket_ = constants.sums_gradients ? 0 : buckets_.size();
  exposed_seconds_ = 0;
}

void Exchange::await_grains(size_t count) {
  open_ends_ = std::vector<std::atomic<int64_t>>(count);
  for (std::atomic<int64_t>& open_end : open_ends_) {
    open_end = INT64_MAX;
  }
}

void Exchange::advance_while_idle() {
  int64_t open_end = 0;
  for (const std::atomic<int64_t>& of_grain : open_ends_) {
    open_end = std::max(open_end, of_grain.load());
  }
  // At 0 the backward pass is over, and nothing is left to hide behind.
  if (open_end > 0) {
    advance(open_end);
  }
}

void Exchange::advance_between_kernels() {
  const Stopwatch stopwatch;
  advance_while_idle();
  exposed_seconds_ += stopwatch.seconds();
}

void Exchange::advance(int64_t open_end) {
  while (is_due()) {
    const Range bucket = buckets_[bucket_];
    if (phase_ == Phase::waiting) {
      if (open_end > bucket.first) {
        return;
      }
      under_way_.lap();
      world_.start_reduce_scatter(accumulator_.seal(bucket));
      phase_ = Phase::summing;
    } else if (!world_.advance_collective()) {
      return;
    } else if (phase_ == Phase::summing) {
      const Range own = even_range(bucket.count, world_.size(), world_.rank());
      accumulator_.convert({bucket.first + own.first, own.count});
      world_.start_all_gather(
          {accumulator_.gradient() + bucket.first, static_cast<size_t>(bucket.count)});
      phase_ = Phase::sharing;
    } else {
      costs_.seconds_under_way += under_way_.seconds();
      phase_ = Phase::waiting;
      ++bucket_;
    }
  }
}

double Exchange::finish() {
  const Stopwatch stopwatch;
  const int64_t sent_before = world_.ring_bytes_sent();
  const auto has_ended = [&] {
    advance(0);
    return !is_due();
  };
  world_.wait_until(has_ended, "the sum of the gradients");
  costs_.bytes_after_backward += world_.ring_bytes_sent() - sent_before;
  return exposed_seconds_ + stopwatch.seconds();
}

}  // namespace lockstep::cpu
