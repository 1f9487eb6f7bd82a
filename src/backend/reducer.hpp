#pragma once

#include <span>
#include <vector>

#include "backend/buckets.hpp"
#include "lockstep/backend/device.hpp"
#include "lockstep/comm/world.hpp"
#include "lockstep/core/stopwatch.hpp"

namespace lockstep {

// What a back end supplies to the Reducer: in-place collectives and kernels on its own arrays.
// Ranges count parameters, and pointers are the device's. Any call but fetch() may return before
// its work is done.
class ReducerBackend {
 public:
  struct HostSums {
    const uint64_t* totals;   // the words of at least the reported totals
    const uint32_t* largest;  // magnitude_bits() for each parameter tensor
    const double* squares;    // of each parameter tensor's gradient
    uint64_t digest;
  };

  virtual ~ReducerBackend() = default;
  // The parameters that the rank has lasting sums for, and any padding that the collectives need.
  virtual Range summed() const = 0;
  virtual uint64_t* quanta() const = 0;  // of those
  virtual uint64_t* totals() const = 0;

  // For a state that is not sharded.
  virtual void reduce_scatter(Range bucket) = 0;  // of the quanta
  virtual void convert(Range shard) = 0;          // from quanta to floats
  virtual void all_gather(Range bucket) = 0;      // of the floats

  // For one that is. A count is at most that of a StateLayout::Part.
  virtual void reduce(uint64_t* words, int64_t count, int owner) = 0;
  virtual void add(uint64_t* sums, uint64_t* terms, int64_t count) = 0;
  virtual uint64_t* zeros(int64_t count) = 0;  // valid until the next call

  // Whether the next call may follow the last of those three collectives. Never blocks.
  virtual bool is_ready() = 0;

  virtual void all_reduce_totals() = 0;
  virtual void all_reduce_largest() = 0;
  // Converts a sharded state's own quanta. Then sums the gradient's squares by chunks, for
  // which a sharded state needs the other ranks.
  virtual void sum_squares() = 0;
  // `words` has the indices of `range` for digest_term().
  virtual void add_to_digest(uint64_t* words, Range range) = 0;
  // Waits for all of the above.
  virtual HostSums fetch() = 0;
};

// Sums a step's gradient over the ranks, a bucket at a time, so that communication can overlap the
// backward pass. One collective ends before the next starts, so all ranks call them in one order,
// however their timing differs.
//
// A bucket is reduce-scattered as integers, converted and all-gathered. If the state is sharded,
// each part of it is instead summed on its owner, and stays there.
class Reducer {
 public:
  // The arguments must outlive the reducer. Tests may give their own `buckets`, last to first.
  Reducer(const ModelSpec& spec, const StateLayout& layout, World& world, ReducerBackend& backend,
          const std::vector<Range>& buckets = {});

  size_t bucket_count() const { return buckets_.size(); }
  BucketPlan plan(Schedule& schedule) const {
    return plan_buckets(spec_, layout_.sharding(), buckets_, schedule);
  }

  // A step calls these four in order. advance() is optional, and never waits for another rank: it
  // makes progress on the first `complete_buckets`, to which no grain of this rank will add again.
  void begin(const StepConstants& constants);
  void advance(size_t complete_buckets);
  // Reduces the remaining buckets, then the totals and maxima. Collective.
  void finish();
  // Waits for the back end. The caller sets communication_seconds.
  StepSums results();

  // If so, grains run one at a time, and each has a round of its own: all the buckets, which come
  // from the windows in its arena. finish() joins the rounds of ranks that have more grains.
  bool has_rounds() const { return sums_gradients_ && layout_.sharding() == Sharding::full; }
  void begin_round(const BucketPlan& plan, std::byte* arena);
  // As advance(), but it returns only once those buckets are with the back end.
  void drain(size_t complete_buckets);

  // By parameter, from the last results() of a gradient.
  const std::vector<double>& gradient_squares() const { return gradient_squares_; }
  // The host's time, over all steps, during which a bucket was being reduced.
  double seconds_in_flight() const { return seconds_in_flight_; }

 private:
  // Each starts the bucket's next collective, or returns false if it has had them all.
  bool continue_whole_bucket(Range bucket);
  bool continue_sharded_bucket(Range bucket);
  uint64_t* terms_of(Range range) const;

  const ModelSpec& spec_;
  const StateLayout& layout_;
  World& world_;
  ReducerBackend& backend_;
  std::vector<Range> buckets_;
  bool sums_gradients_ = false;
  bool digests_ = false;
  int64_t rounds_left_ = 0;
  std::vector<uint64_t*> windows_;  // of the round, by bucket; null for nothing
  size_t bucket_ = 0;               // the first that is not yet reduced
  size_t collectives_ = 0;          // that it has started
  std::vector<double> gradient_squares_;
  Stopwatch bucket_clock_;
  double seconds_in_flight_ = 0;
};

}  // namespace lockstep
