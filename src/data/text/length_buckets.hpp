#pragma once

#include <cstdint>
#include <vector>

#include "lockstep/core/grain.hpp"

namespace lockstep::data {

struct PairLengths {
  int64_t target = 0;  // first, because pairs are sorted by it first
  int64_t source = 0;

  auto operator<=>(const PairLengths&) const = default;  // NOLINT(modernize-use-nullptr)
};

// Length bucketing. Sentence pairs are sorted by padded length and grouped into buckets, one for
// each grain, in which rows x longest length stays within a budget of tokens. Each epoch shuffles
// the pairs of equal length, and then the buckets, so all epochs have the same shapes.
class LengthBuckets {
 public:
  struct Bucket {
    GrainShape shape;  // its lengths are the source's and the target's
    std::vector<int64_t> pairs;
  };

  // A pair above the budget gets a bucket of its own.
  LengthBuckets(const std::vector<PairLengths>& lengths, int64_t budget);

  int64_t size() const { return std::ssize(slices_); }
  Bucket sorted(int64_t index) const;
  Bucket shuffled(int64_t index, uint64_t seed, int64_t epoch) const;

  GrainShape largest_shape() const;
  int64_t padded_tokens() const;  // of sources and targets

 private:
  struct Slice {
    int64_t first = 0;  // in order_
    int64_t count = 0;
    GrainShape shape;
  };

  std::vector<int64_t> order_;
  std::vector<int64_t> tie_starts_;  // of each run of equal lengths in order_, and then its end
  std::vector<Slice> slices_;
};

}  // namespace lockstep::data
