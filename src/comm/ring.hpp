#pragma once

#include <mpi.h>

#include <array>
#include <vector>

#include "lockstep/comm/world.hpp"

namespace lockstep {

// Passes the even_range()s of an array around the ranks, one trip at a time, and never blocks.
// A trip has ranks - 1 turns. In each, a rank sends one piece to the next rank and receives another
// from the previous, which is the piece that it sends in the turn after.
class Ring {
 public:
  // A message stays in cache between its arrival and its addition.
  static constexpr int64_t message_bytes = 1 << 18;

  Ring() = default;
  Ring(MPI_Comm ranks, int rank, int size) : ranks_(ranks), rank_(rank), size_(size) {}

  // Each piece gains a rank's words at every stop, and ends at the rank that owns it.
  void start_sum(std::span<uint64_t> words);
  // Each piece starts at the rank that owns it.
  void start_share(std::span<float> values);

  // Does all that can be done without waiting, and returns whether the trip has ended.
  bool advance();

  int64_t bytes_sent() const { return bytes_sent_; }

 private:
  // Messages under way in each direction. Several keep the link busy while nobody polls.
  static constexpr int64_t window = 8;

  // Messages end in the order in which they were posted.
  struct Direction {
    int64_t posted = 0;
    int64_t ended = 0;
    std::array<MPI_Request, window> requests = {};

    MPI_Request* next_request() { return &requests[posted++ % window]; }
    bool has_room(int64_t limit) const { return posted < limit && posted < ended + window; }
    bool oldest_has_ended();
  };

  void start(void* items, int64_t count, bool sums);
  int64_t item_bytes() const { return sums_ ? sizeof(uint64_t) : sizeof(float); }
  MPI_Datatype item_type() const { return sums_ ? MPI_UINT64_T : MPI_FLOAT; }
  // The items in a message of the rank `sender`; none where its piece has run out.
  Range items_in(int64_t message, int sender) const;
  uint64_t* landing_place(int64_t message);

  void post_receive();
  void post_send();
  void take_in(int64_t message);

  MPI_Comm ranks_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;

  std::byte* items_ = nullptr;
  int64_t count_ = 0;
  bool sums_ = false;
  int64_t messages_per_turn_ = 0;
  Direction in_;
  Direction out_;
  std::array<std::vector<uint64_t>, window> landing_places_;  // of words that are yet to be added
  int64_t bytes_sent_ = 0;
};

}  // namespace lockstep
