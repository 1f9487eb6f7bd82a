#pragma once

#include <array>
#include <cstdint>
#include <vector>

// The shuffled order of samples. It must never change: a resumed run recomputes it from the seed.

namespace lockstep::data {

// A pseudorandom permutation of [0, size), computed per index without a table.
class Permutation {
 public:
  Permutation(int64_t size, uint64_t key, uint64_t epoch, uint32_t stream);

  int64_t operator()(int64_t index) const;

 private:
  int64_t size_;
  int half_bits_;
  std::array<uint32_t, 8> round_keys_ = {};
};

inline constexpr int64_t window_blocks = 256;

// A block is a run of consecutive rows with about 2^20 values.
int64_t block_rows(int64_t sample_values);

// The order of one epoch. The blocks are shuffled, and then the samples within each window of
// `window_blocks` blocks, so that at any time the reads stay within a few hundred contiguous ranges
// of a file. A set that fits one window is shuffled fully.
class EpochOrder {
 public:
  EpochOrder(int64_t samples, int64_t sample_values, uint64_t seed, int64_t epoch);

  int64_t row(int64_t index) const;

 private:
  int64_t shuffled_in_window(int64_t index) const;

  int64_t samples_;
  int64_t block_rows_;
  int64_t epoch_;
  uint64_t window_key_;
  Permutation blocks_;
  std::vector<int64_t> few_blocks_;  // a table of blocks_, which is slow to evaluate when tiny
  int64_t rotation_;
};

}  // namespace lockstep::data
