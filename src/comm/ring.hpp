#pragma once

#include <mpi.h>

#include <array>
#include <vector>

#include "comm/exchange.hpp"

namespace lockstep {

// In a reduce-scatter or an all-gather, the shards are the array's even_range()s. In each of
// ranks - 1 turns, a rank sends one shard to the next rank and receives another from the previous,
// which it sends on in the following turn. In a reduce, the whole array goes round once.
class Ring : public Exchange {
 public:
  // A message stays in cache between its arrival and its addition.
  static constexpr int64_t message_bytes = 1 << 18;

  Ring() = default;
  Ring(MPI_Comm ranks, int rank, int size) : ranks_(ranks), rank_(rank), size_(size) {}

  // Each rank adds its words to a shard as it passes; the shard ends at the rank that owns it.
  void start_reduce_scatter(std::span<uint64_t> words) override {
    start(words.data(), words.size(), true);
  }
  void start_all_gather(std::span<float> values) override {
    start(values.data(), values.size(), false);
  }
  void start_reduce(std::span<uint64_t> words, int owner) override;
  bool advance() override;

  int64_t bytes_sent() const { return bytes_sent_; }

 private:
  // Messages in flight in each direction. Several keep the link busy while nobody polls.
  static constexpr int64_t window = 8;

  // Messages complete in the order in which they were posted.
  struct Direction {
    int64_t messages = 0;
    int64_t posted = 0;
    int64_t ended = 0;
    std::array<MPI_Request, window> requests = {};

    MPI_Request* next_request() { return &requests[posted++ % window]; }
    bool has_room(int64_t limit) const { return posted < limit && posted < ended + window; }
    bool test_oldest();
  };

  void start(void* items, size_t count, bool sums);
  int64_t item_bytes() const { return sums_ ? sizeof(uint64_t) : sizeof(float); }
  MPI_Datatype item_type() const { return sums_ ? MPI_UINT64_T : MPI_FLOAT; }
  // The items in a message of the rank `sender`; none where its shard has run out.
  Range items_in(int64_t message, int sender) const;
  uint64_t* receive_buffer(int64_t message);

  void post_receive();
  void post_send();
  void add_received(int64_t message);

  MPI_Comm ranks_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;

  std::byte* items_ = nullptr;
  int64_t count_ = 0;
  bool sums_ = false;
  int64_t shards_ = 1;
  int64_t messages_per_turn_ = 0;
  int64_t own_messages_ = 0;  // which can be sent before any has arrived
  Direction in_;
  Direction out_;
  std::array<std::vector<uint64_t>, window> receive_buffers_;  // for words that are yet to be added
  int64_t bytes_sent_ = 0;
};

}  // namespace lockstep
