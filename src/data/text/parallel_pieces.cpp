#include "data/text/parallel_pieces.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "data/order.hpp"
#include "lockstep/core/random.hpp"

namespace lockstep::data {

int64_t padded_length(int64_t tokens) {
  const auto octave = static_cast<int64_t>(std::bit_floor<uint64_t>(tokens));
  return round_up(tokens, std::max<int64_t>(octave / 4, 2));
}

TokenPieces::TokenPieces(const std::vector<PairLengths>& lengths, int64_t budget)
    : order_(lengths.size()) {
  const auto pad = [budget](int64_t tokens) {
    return std::max(tokens, std::min(padded_length(tokens), budget));
  };
  std::vector<PairLengths> padded(lengths.size());
  std::ranges::transform(lengths, padded.begin(), [&](const PairLengths& pair) {
    return PairLengths{pad(pair.target), pad(pair.source)};
  });
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, {}, [&](int64_t pair) { return padded[pair]; });

  PairLengths longest;
  for (int64_t place = 0; place < std::ssize(order_); ++place) {
    const PairLengths& pair = padded[order_[place]];
    if (place == 0 || pair != padded[order_[place - 1]]) {
      tie_starts_.push_back(place);
    }
    longest = {pair.target, std::max(longest.source, pair.source)};
    if (place == 0 ||
        (cuts_.back().count + 1) * std::max(longest.source, longest.target) > budget) {
      cuts_.push_back({place});
      longest = pair;
    }
    // Rows are padded too, or each count would be a shape of its own.
    Cut& cut = cuts_.back();
    const int64_t room = std::max<int64_t>(budget / std::max(longest.source, longest.target), 1);
    const auto rows = static_cast<int64_t>(std::bit_ceil<uint64_t>(++cut.count));
    cut.shape = {std::min(rows, room), {longest.source, longest.target}};
  }
  tie_starts_.push_back(std::ssize(order_));
}

TokenPieces::Range TokenPieces::sorted(int64_t index) const {
  const Cut& cut = cuts_.at(index);
  return {cut.shape, {order_.begin() + cut.first, order_.begin() + cut.first + cut.count}};
}

TokenPieces::Range TokenPieces::shuffled(int64_t index, uint64_t seed, int64_t epoch) const {
  const Cut& cut = cuts_.at(Permutation(size(), random_key(seed, "order.pieces"), epoch, 0)(index));
  const uint64_t tie_key = random_key(seed, "order.ties");
  Range piece = {cut.shape};
  for (int64_t place = cut.first; place < cut.first + cut.count; ++place) {
    const auto end = std::ranges::upper_bound(tie_starts_, place);
    const int64_t start = *(end - 1);
    const Permutation within(*end - start, tie_key, epoch,
                             static_cast<uint32_t>(end - tie_starts_.begin()));
    piece.pairs.push_back(order_[start + within(place - start)]);
  }
  return piece;
}

// Targets weigh most, because each has a row of logits.
GrainShape TokenPieces::largest_shape() const {
  const auto weight = [](const Cut& cut) {
    return cut.shape.rows * (cut.shape.lengths[0] + 4 * cut.shape.lengths[1]);
  };
  return std::ranges::max(cuts_, {}, weight).shape;
}

int64_t TokenPieces::padded_tokens() const {
  int64_t tokens = 0;
  for (const Cut& cut : cuts_) {
    tokens += cut.shape.rows * (cut.shape.lengths[0] + cut.shape.lengths[1]);
  }
  return tokens;
}

}  // namespace lockstep::data
