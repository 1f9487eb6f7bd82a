#include "data/text/length_buckets.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "data/order.hpp"
#include "lockstep/core/random.hpp"

namespace lockstep::data {

LengthBuckets::LengthBuckets(const std::vector<PairLengths>& lengths, int64_t budget)
    : order_(lengths.size()) {
  // To 2, 4, ... 16, 20, 24, 28, 32, 40, ...: four lengths per doubling, so grains have few shapes.
  const auto pad = [budget](int64_t tokens) {
    const auto octave = static_cast<int64_t>(std::bit_floor<uint64_t>(tokens));
    return std::max(tokens, std::min(round_up(tokens, std::max<int64_t>(octave / 4, 2)), budget));
  };
  std::vector<PairLengths> padded(lengths.size());
  std::ranges::transform(lengths, padded.begin(), [&](const PairLengths& pair) {
    return PairLengths{pad(pair.target), pad(pair.source)};
  });
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, {}, [&](int64_t pair) { return padded[pair]; });

  PairLengths longest;
  for (int64_t at = 0; at < std::ssize(order_); ++at) {
    const PairLengths& pair = padded[order_[at]];
    if (at == 0 || pair != padded[order_[at - 1]]) {
      tie_starts_.push_back(at);
    }
    longest = {pair.target, std::max(longest.source, pair.source)};
    if (at == 0 || (slices_.back().count + 1) * std::max(longest.source, longest.target) > budget) {
      slices_.push_back({at});
      longest = pair;
    }
    // The number of rows is padded too, to limit the number of distinct shapes.
    Slice& slice = slices_.back();
    const int64_t max_rows =
        std::max<int64_t>(budget / std::max(longest.source, longest.target), 1);
    const auto rows = static_cast<int64_t>(std::bit_ceil<uint64_t>(++slice.count));
    slice.shape = {std::min(rows, max_rows), {longest.source, longest.target}};
  }
  tie_starts_.push_back(std::ssize(order_));
}

LengthBuckets::Bucket LengthBuckets::sorted(int64_t index) const {
  const Slice& slice = slices_.at(index);
  return {slice.shape, {order_.begin() + slice.first, order_.begin() + slice.first + slice.count}};
}

LengthBuckets::Bucket LengthBuckets::shuffled(int64_t index, uint64_t seed, int64_t epoch) const {
  const Slice& slice =
      slices_.at(Permutation(size(), random_key(seed, "order.pieces"), epoch, 0)(index));
  const uint64_t tie_key = random_key(seed, "order.ties");
  Bucket bucket = {slice.shape};
  for (int64_t at = slice.first; at < slice.first + slice.count; ++at) {
    const auto end = std::ranges::upper_bound(tie_starts_, at);
    const int64_t start = *(end - 1);
    const Permutation within(*end - start, tie_key, epoch,
                             static_cast<uint32_t>(end - tie_starts_.begin()));
    bucket.pairs.push_back(order_[start + within(at - start)]);
  }
  return bucket;
}

// Target tokens take the most memory, because each has a row of logits.
GrainShape LengthBuckets::largest_shape() const {
  const auto weight = [](const Slice& slice) {
    return slice.shape.rows * (slice.shape.lengths[0] + 4 * slice.shape.lengths[1]);
  };
  return std::ranges::max(slices_, {}, weight).shape;
}

int64_t LengthBuckets::padded_tokens() const {
  int64_t tokens = 0;
  for (const Slice& slice : slices_) {
    tokens += slice.shape.rows * (slice.shape.lengths[0] + slice.shape.lengths[1]);
  }
  return tokens;
}

}  // namespace lockstep::data
