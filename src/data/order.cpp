#include "data/order.hpp"

#include <algorithm>
#include <bit>

#include "lockstep/core/random.hpp"
#include "lockstep/core/shape.hpp"

namespace lockstep::data {
namespace {

constexpr int64_t max_listed_blocks = 16;

// Every input bit reaches the high half of the result.
uint64_t scrambled(uint64_t value) {
  value *= 0x9E3779B97F4A7C15;
  value ^= value >> 32;
  return value * 0xD6E8FEB86659FD93;
}

}  // namespace

// Halves of fewer than three bits would favour some orders of a tiny set.
Permutation::Permutation(int64_t size, uint64_t key, uint64_t epoch, uint32_t stream)
    : size_(size),
      half_bits_(std::max(3, static_cast<int>(std::bit_width<uint64_t>(size) + 1) / 2)) {
  RandomSequence random(key, epoch, stream);
  for (uint32_t& round_key : round_keys_) {
    round_key = random.word();
  }
}

// A Feistel network permutes [0, 4^half_bits). Repeating it until the result is below the size
// (cycle walking) permutes [0, size).
int64_t Permutation::operator()(int64_t index) const {
  do {
    uint64_t left = static_cast<uint64_t>(index) >> half_bits_;
    uint64_t right = static_cast<uint64_t>(index) - (left << half_bits_);
    for (const uint64_t round_key : round_keys_) {
      left ^= scrambled(round_key << 32 | right) >> (64 - half_bits_);
      std::swap(left, right);
    }
    index = static_cast<int64_t>(left << half_bits_ | right);
  } while (index >= size_);
  return index;
}

int64_t block_rows(int64_t sample_values) {
  return ceil_div(1 << 20, sample_values);
}

EpochOrder::EpochOrder(int64_t samples, int64_t sample_values, uint64_t seed, int64_t epoch)
    : samples_(samples),
      block_rows_(block_rows(sample_values)),
      epoch_(epoch),
      window_key_(random_key(seed, "order.windows")),
      blocks_(samples / block_rows_, random_key(seed, "order.blocks"), epoch, 0),
      rotation_(Permutation(samples, random_key(seed, "order.rotation"), epoch, 0)(0)) {
  const int64_t blocks = samples / block_rows_;
  for (int64_t slot = 0; blocks <= max_listed_blocks && slot < blocks; ++slot) {
    few_blocks_.push_back(blocks_(slot));
  }
}

// Windows differ in size by one sample at most, so none is left with a few blocks.
int64_t EpochOrder::shuffled_in_window(int64_t index) const {
  const int64_t windows = ceil_div(samples_, window_blocks * block_rows_);
  const int64_t short_size = samples_ / windows;
  const int64_t long_windows = samples_ % windows;
  const bool is_long = index < long_windows * (short_size + 1);
  const int64_t window = is_long ? index / (short_size + 1) : (index - long_windows) / short_size;
  const int64_t start = window * short_size + std::min(window, long_windows);
  const Permutation within(short_size + (is_long ? 1 : 0), window_key_, epoch_,
                           static_cast<uint32_t>(window));
  return start + within(index - start);
}

// The incomplete block is always last. Each epoch rotates the rows by another amount, which changes
// that block's rows and every block's boundaries.
int64_t EpochOrder::row(int64_t index) const {
  index = shuffled_in_window(index);
  const int64_t slot = index / block_rows_;
  int64_t block = slot;
  if (slot < samples_ / block_rows_) {
    block = few_blocks_.empty() ? blocks_(slot) : few_blocks_[slot];
  }
  return (block * block_rows_ + index % block_rows_ + rotation_) % samples_;
}

}  // namespace lockstep::data
