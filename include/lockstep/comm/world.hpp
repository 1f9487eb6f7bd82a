#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// The items [first, first + count).
struct Range {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
};

// The items that are in both. If there are none, the count is 0.
Range overlap(Range a, Range b);

// Part `index` of `total` items cut into `parts` as evenly as can be; the first parts are longer.
Range even_range(int64_t total, int64_t parts, int64_t index);

// The buckets in which a gradient of `floats` is reduced, in the order in which the backward pass
// completes them: last to first. The one that holds the last parameters is padded, so that every
// bucket splits into equal, aligned shards for the ranks.
std::vector<Range> gradient_buckets(int64_t floats, int64_t ranks);

inline constexpr double default_hang_timeout = 600;

// What carries the sums of the gradient and its all-gathers. Both give the same bits.
enum class Collectives { automatic, mpi, ring };

// The ranks of the job. Collectives are called by the main thread of every rank, in one order. No
// wait lasts for ever: after the hang timeout it throws, naming the ranks that did not arrive.
class World {
 public:
  // A world of one, which makes no MPI call.
  World();
  // Starts MPI if a launcher started this process. Refuses a launcher that cannot form one world.
  static std::unique_ptr<World> join();
  ~World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  // A world of this rank alone. It keeps its local rank, and so its GPU.
  std::unique_ptr<World> alone() const;

  // Finalises MPI. The destructor does not, because that would hang a job that is handling an
  // error.
  void leave();
  // Ends every rank.
  [[noreturn]] void abort(int exit_code);

  int rank() const;
  int size() const;
  bool is_root() const { return rank() == 0; }
  int local_rank() const { return local_rank_; }  // among the ranks of this node
  int local_size() const { return local_size_; }

  // Integer sums and maxima, in place: the order in which ranks combine cannot change them.
  void sum(std::span<uint64_t> words);
  void max(std::span<uint32_t> words);
  // Leaves the sum in this rank's even_range() of `words`, and partial sums in the rest.
  void reduce_scatter(std::span<uint64_t> words);
  // Fills in every other rank's even_range() of `values`.
  void all_gather(std::span<float> values);
  // Leaves the sum on `owner`, and partial sums on the other ranks.
  void reduce(std::span<uint64_t> words, int owner);
  // Non-blocking forms: start one, then call advance_collective() until it returns true. No other
  // collective may come in between.
  void start_reduce_scatter(std::span<uint64_t> words);
  void start_all_gather(std::span<float> values);
  void start_reduce(std::span<uint64_t> words, int owner);
  bool advance_collective();
  // The bytes that the ring has sent so far.
  int64_t ring_bytes_sent() const;
  // Sets what carries those three. `automatic` takes the ring within a host. Between hosts it takes
  // MPI's own collectives, unless the ring is clearly faster in a trial on so many words. Returns
  // the choice and its reason.
  std::string choose_collectives(Collectives choice, int64_t words);

  void broadcast(std::span<std::byte> bytes, int sender = 0);
  // From rank 0.
  void broadcast(std::string& text);
  // Every rank's text or bytes, on every rank.
  std::vector<std::string> gather(const std::string& text);

  // Runs `action`, which makes no collective call. If it throws on any rank, every rank throws a
  // SharedError with the message of the lowest.
  void together(const std::function<void()>& action);
  // The same, but only rank 0 acts.
  void on_root(const std::function<void()>& action);

  // Polls `done` under the hang timeout, for waits outside MPI. `what` completes "waiting for ...".
  void wait_until(const std::function<bool()>& done, std::string_view what);
  // The same for a slow disk: it may take far longer, and the other ranks go on waiting meanwhile.
  // `progress` returns a number that grows while the disk works.
  void wait_for_disk(const std::function<bool()>& done, const std::function<int64_t()>& progress,
                     std::string_view what);

  // 0 waits for ever.
  void set_hang_timeout(double seconds);
  // From the first call on, a rank that neither calls this nor waits for twice the timeout ends
  // itself. That covers hangs which no other rank is left to notice.
  void heartbeat();

 private:
  friend class Courier;
  struct Impl;
  std::unique_ptr<Impl> impl_;
  int local_rank_ = 0;
  int local_size_ = 1;
};

std::string host_name();

// Whether the launcher numbers this process 0. That process reports errors when no world exists.
bool is_first_launched();

}  // namespace lockstep
