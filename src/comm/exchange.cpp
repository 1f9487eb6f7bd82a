#include "comm/exchange.hpp"

#include <algorithm>

#include "comm/world_impl.hpp"
#include "lockstep/core/format.hpp"
#include "lockstep/core/stopwatch.hpp"

namespace lockstep {
namespace {

class MpiExchange : public Exchange {
 public:
  MpiExchange(MPI_Comm ranks, int rank, int size)
      : ranks_(ranks), rank_(rank), counts_(size), firsts_(size) {}

  // In place, MPI would leave the shard at the start of the array.
  void start_reduce_scatter(std::span<uint64_t> words) override {
    cut_into_shards(words.size());
    own_shard_ = words.subspan(firsts_[rank_], counts_[rank_]);
    sums_.resize(own_shard_.size());
    CALL_MPI(MPI_Ireduce_scatter, words.data(), sums_.data(), counts_.data(), MPI_UINT64_T, MPI_SUM,
             ranks_, &request_);
  }

  void start_all_gather(std::span<float> values) override {
    cut_into_shards(values.size());
    CALL_MPI(MPI_Iallgatherv, MPI_IN_PLACE, 0, MPI_FLOAT, values.data(), counts_.data(),
             firsts_.data(), MPI_FLOAT, ranks_, &request_);
  }

  void start_reduce(std::span<uint64_t> words, int owner) override {
    CALL_MPI(MPI_Ireduce, rank_ == owner ? MPI_IN_PLACE : words.data(),
             rank_ == owner ? words.data() : nullptr, as_count(words.size()), MPI_UINT64_T, MPI_SUM,
             owner, ranks_, &request_);
  }

  bool advance() override {
    if (!has_ended(request_)) {
      return false;
    }
    std::copy_n(sums_.begin(), own_shard_.size(), own_shard_.begin());
    own_shard_ = {};
    return true;
  }

 private:
  void cut_into_shards(size_t items) {
    for (int rank = 0; rank < std::ssize(counts_); ++rank) {
      const Range shard = even_range(as_count(items), std::ssize(counts_), rank);
      firsts_[rank] = static_cast<int>(shard.first);
      counts_[rank] = static_cast<int>(shard.count);
    }
  }

  MPI_Comm ranks_;
  int rank_;
  std::vector<int> counts_;  // these two by rank
  std::vector<int> firsts_;
  std::vector<uint64_t> sums_;
  std::span<uint64_t> own_shard_;  // where they go
  MPI_Request request_ = MPI_REQUEST_NULL;
};

// The microseconds in which the slowest rank has summed a bucket. The first of the rounds also
// opens the connections.
uint32_t time_of_bucket(World& world, int64_t count) {
  constexpr int rounds = 3;
  std::vector<uint64_t> words(count);
  std::vector<float> values(count);
  uint32_t best = UINT32_MAX;
  for (int round = 0; round < rounds; ++round) {
    const Stopwatch stopwatch;
    world.reduce_scatter(words);
    world.all_gather(values);
    auto time = static_cast<uint32_t>(std::min(1e6 * stopwatch.seconds(), 1e9));
    world.max({&time, 1});
    best = std::min(best, time);
  }
  return best;
}

}  // namespace

std::unique_ptr<Exchange> make_mpi_exchange(MPI_Comm ranks, int rank, int size) {
  return std::make_unique<MpiExchange>(ranks, rank, size);
}

std::string World::choose_collectives(Collectives choice, int64_t words) {
  constexpr int64_t max_trial_words = 1 << 21;
  constexpr double clearly_faster = 0.9;
  Impl& impl = *impl_;
  impl.exchange = &impl.ring;
  if (size() == 1 || choice == Collectives::ring ||
      (choice == Collectives::automatic && local_size() == size())) {
    return "lockstep's ring";
  }
  if (choice == Collectives::mpi) {
    impl.exchange = impl.mpi_exchange.get();
    return "MPI's own";
  }
  words = std::min(words, max_trial_words);
  const double by_ring = time_of_bucket(*this, words);
  impl.exchange = impl.mpi_exchange.get();
  const double by_mpi = time_of_bucket(*this, words);
  if (by_ring < clearly_faster * by_mpi) {
    impl.exchange = &impl.ring;
  }
  return fmt::format(
      "{} (a trial between these hosts took {:.1f} ms by MPI, {:.1f} ms by the ring)",
      impl.exchange == &impl.ring ? "lockstep's ring" : "MPI's own", by_mpi / 1e3, by_ring / 1e3);
}

}  // namespace lockstep
