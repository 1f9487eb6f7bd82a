#include "comm/ring.hpp"

#include <algorithm>

#include "comm/mpi_call.hpp"
#include "lockstep/core/shape.hpp"

namespace lockstep {

std::vector<Range> gradient_buckets(int64_t floats, int64_t ranks) {
  constexpr int64_t aligned_floats = 64;
  constexpr int64_t message_words = Ring::message_bytes / sizeof(uint64_t);
  const int64_t unit = ranks * aligned_floats;
  // With less than a full message for each rank, latency would dominate. But the last bucket
  // overlaps no computation, so buckets should not be large either.
  const int64_t wanted = std::max(std::min<int64_t>(floats / 8, 1 << 23), ranks * message_words);
  const int64_t usual = round_up(ranks == 1 ? std::max(floats, unit) : wanted, unit);
  std::vector<Range> buckets;
  for (int64_t end = round_up(std::max<int64_t>(floats, 1), unit); end > 0;) {
    const int64_t count = std::min(usual, end);
    end -= count;
    buckets.push_back({end, count});
  }
  return buckets;
}

bool Ring::Direction::test_oldest() {
  return ended < posted && has_ended(requests[ended % window]);
}

void Ring::start(void* items, size_t count, bool sums) {
  items_ = static_cast<std::byte*>(items);
  count_ = static_cast<int64_t>(count);
  sums_ = sums;
  messages_per_turn_ = ceil_div(ceil_div(count_, size_) * item_bytes(), message_bytes);
  shards_ = size_;
  own_messages_ = messages_per_turn_;
  in_ = {(size_ - 1) * messages_per_turn_};
  out_ = {in_.messages};
}

void Ring::start_reduce(std::span<uint64_t> words, int owner) {
  start(words.data(), words.size(), true);
  const bool is_first = rank_ == (owner + 1) % size_;
  shards_ = 1;
  messages_per_turn_ = ceil_div(count_ * item_bytes(), message_bytes);
  own_messages_ = is_first ? messages_per_turn_ : 0;
  in_ = {is_first ? 0 : messages_per_turn_};
  out_ = {rank_ == owner ? 0 : messages_per_turn_};
}

bool Ring::advance() {
  while (in_.ended < in_.messages || out_.ended < out_.messages) {
    while (in_.has_room(in_.messages)) {
      post_receive();
    }
    // After the first turn, a rank passes on what it has received.
    while (out_.has_room(std::min(out_.messages, in_.ended + own_messages_))) {
      post_send();
    }
    if (in_.test_oldest()) {
      add_received(in_.ended++);
    } else if (out_.test_oldest()) {
      bytes_sent_ += items_in(out_.ended++, rank_).count * item_bytes();
    } else {
      return false;
    }
  }
  return true;
}

Range Ring::items_in(int64_t message, int sender) const {
  const int64_t behind = message / messages_per_turn_ + (sums_ ? 1 : 0);
  const Range shard = even_range(count_, shards_, (sender + size_ - behind) % shards_);
  const int64_t message_items = message_bytes / item_bytes();
  const int64_t done = std::min(message % messages_per_turn_ * message_items, shard.count);
  return {shard.first + done, std::min(message_items, shard.count - done)};
}

uint64_t* Ring::receive_buffer(int64_t message) {
  std::vector<uint64_t>& place = receive_buffers_[message % window];
  place.resize(message_bytes / sizeof(uint64_t));
  return place.data();
}

void Ring::post_receive() {
  const int previous = (rank_ + size_ - 1) % size_;
  const Range in = items_in(in_.posted, previous);
  void* place = items_ + in.first * item_bytes();
  if (sums_) {
    place = receive_buffer(in_.posted);
  }
  CALL_MPI(MPI_Irecv, place, static_cast<int>(in.count), item_type(), previous, 0, ranks_,
           in_.next_request());
}

void Ring::post_send() {
  const Range out = items_in(out_.posted, rank_);
  CALL_MPI(MPI_Isend, items_ + out.first * item_bytes(), static_cast<int>(out.count), item_type(),
           (rank_ + 1) % size_, 0, ranks_, out_.next_request());
}

// The words are integers, so the order of addition cannot change their sum.
void Ring::add_received(int64_t message) {
  if (sums_) {
    const Range in = items_in(message, (rank_ + size_ - 1) % size_);
    uint64_t* sums = reinterpret_cast<uint64_t*>(items_) + in.first;
    std::transform(sums, sums + in.count, receive_buffer(message), sums, std::plus());
  }
}

}  // namespace lockstep
