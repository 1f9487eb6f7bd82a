#pragma once

#include <span>
#include <vector>

#include "lockstep/backend/device.hpp"
#include "lockstep/comm/world.hpp"
#include "lockstep/core/stopwatch.hpp"

namespace lockstep {

// What a back end supplies to the Reducer: in-place collectives and kernels on its own arrays.
// Ranges count parameters. Any call but fetch() may return before its work is done.
class ReducerBackend {
 public:
  struct HostSums {
    const uint64_t* totals;           // the words of at least the reported totals
    const uint32_t* largest;          // magnitude_bits() for each parameter tensor
    std::span<const double> squares;  // the partial sums from sum_squares()
  };

  virtual ~ReducerBackend() = default;
  // The length of the gradient's arrays: the parameters, and any padding that the collectives need.
  virtual int64_t array_length() const = 0;

  virtual void reduce_scatter(Range bucket) = 0;  // of the quanta
  virtual void convert(Range shard) = 0;          // from quanta to floats
  virtual void all_gather(Range bucket) = 0;      // of the floats
  // Whether the next call may follow the last of those two collectives. Never blocks.
  virtual bool is_ready() = 0;

  virtual void all_reduce_totals() = 0;
  virtual void all_reduce_largest() = 0;
  // Sums the gradient's squares in chunks, whose edges must not depend on the layout.
  virtual void sum_squares() = 0;
  // Waits for all of the above.
  virtual HostSums fetch() = 0;
};

// Sums a step's gradient over the ranks, a bucket at a time, so that communication can overlap the
// backward pass. Each bucket is reduce-scattered as integers, converted and all-gathered before the
// next starts, so all ranks call the collectives in one order, however their timing differs.
class Reducer {
 public:
  // The arguments must outlive the reducer. Tests may give their own `buckets`, last to first.
  Reducer(const ModelSpec& spec, World& world, ReducerBackend& backend,
          const std::vector<Range>& buckets = {});

  // At least one. Buckets depend only on the model and the number of ranks, so a rank without
  // grains has the same. Bucket 0 holds the last parameters, whose gradients are complete first.
  size_t bucket_count() const { return buckets_.size(); }
  // For each bucket, the number of instructions after which it and all earlier ones are complete.
  std::vector<size_t> bucket_ends(const Schedule& schedule) const;

  // A step calls these four in order. advance() is optional, and never waits for another rank: it
  // makes progress on the first `complete_buckets`, to which no grain of this rank will add again.
  void begin(const StepConstants& constants);
  void advance(size_t complete_buckets);
  // Reduces the remaining buckets, then the totals and maxima. Collective.
  void finish();
  // Waits for the back end. The caller sets communication_seconds.
  StepSums results();

  // The host's time, over all steps, during which a bucket was being reduced.
  double seconds_in_flight() const { return seconds_in_flight_; }

 private:
  enum class Phase { idle, reduce_scatter, all_gather };

  const ModelSpec& spec_;
  World& world_;
  ReducerBackend& backend_;
  std::vector<Range> buckets_;
  bool has_gradient_ = false;
  size_t bucket_ = 0;  // the first that is not yet reduced
  Phase phase_ = Phase::idle;
  Stopwatch bucket_clock_;
  double seconds_in_flight_ = 0;
};

}  // namespace lockstep
