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

// 2, 4, ... 16, 20, 24, 28, 32, 40, ...: four lengths to an octave, so that grains have few shapes.
int64_t padded_length(int64_t tokens);

// Sentence pairs sorted by their padded lengths, and cut into pieces while count x longest stays
// within a budget. Each epoch shuffles the pairs of equal lengths, and then the pieces, so all
// epochs have the same shapes.
class TokenPieces {
 public:
  struct Range {
    GrainShape shape;  // its lengths are the source's and the target's
    std::vector<int64_t> pairs;
  };

  // A pair above the budget gets a piece of its own.
  TokenPieces(const std::vector<PairLengths>& lengths, int64_t budget);

  int64_t size() const { return std::ssize(cuts_); }
  Range sorted(int64_t index) const;
  Range shuffled(int64_t index, uint64_t seed, int64_t epoch) const;

  GrainShape largest_shape() const;
  int64_t padded_tokens() const;  // of sources and targets

 private:
  struct Cut {
    int64_t first = 0;  // in order_
    int64_t count = 0;
    GrainShape shape;
  };

  std::vector<int64_t> order_;
  std::vector<int64_t> tie_starts_;  // of each run of equal lengths in order_, and then its end
  std::vector<Cut> cuts_;
};

}  // namespace lockstep::data
