#pragma once

#include <atomic>
#include <cstring>
#include <span>
#include <vector>

#include "backend/cpu/aligned_memory.hpp"
#include "backend/cpu/workers.hpp"
#include "backend/reducer.hpp"

namespace lockstep::cpu {

// A rank's integer sums, which all its workers add to, and the gradient that they reduce to.
class Accumulator : public ReducerBackend {
 public:
  // The unit of locking, and of dividing a pass among workers. A chunk fits in a core's cache.
  static constexpr int64_t chunk_floats = 16384;

  // The arguments must outlive it.
  Accumulator(const ModelSpec& spec, const StateLayout& layout, World& world, Workers& workers);

  void clear(const StepConstants& constants);

  // Under Sharding::full, the additions that follow go to the windows in this arena.
  void use_windows(const BucketPlan& plan, std::byte* arena);

  // `place.offset` may lie anywhere in its parameter.
  void add_gradient(const AddGradient& place, const float* gradient, int64_t count);
  // Row i of `gradient` belongs to row rows[i] of the parameter. The other rows get nothing.
  void add_rows(const AddGradient& place, std::span<const int32_t> rows, const float* gradient,
                int64_t width);

  // For add_to_total() and add_moments().
  auto word_adder() {
    return [words = totals_.data()](int64_t word, uint64_t amount) {
      std::atomic_ref(words[word]).fetch_add(amount, std::memory_order_relaxed);
    };
  }

  // Returns the bucket's quanta. From now on, adding to them or to any after them is an error.
  std::span<uint64_t> seal(Range bucket);

  // The quanta are unused from the end of a pass to the next clear(). They have room for two floats
  // for each of the rank's own parameters.
  float* lend_quanta();

  Range summed() const override { return summed_; }
  uint64_t* quanta() const override { return quanta_.data(); }
  uint64_t* totals() const override { return totals_.data(); }
  void reduce_scatter(Range bucket) override { world_.start_reduce_scatter(seal(bucket)); }
  void convert(Range shard) override;
  void all_gather(Range bucket) override;
  void reduce(uint64_t* words, int64_t count, int owner) override;
  void add(uint64_t* sums, uint64_t* terms, int64_t count) override;
  uint64_t* zeros(int64_t count) override;
  bool is_ready() override { return world_.advance_collective(); }
  void all_reduce_totals() override { world_.sum(totals_.span()); }
  void all_reduce_largest() override { world_.max(largest_); }
  void sum_squares() override;
  void add_to_digest(uint64_t* words, Range range) override;
  HostSums fetch() override;

  float* gradient() const { return gradient_.data(); }  // of the rank's own parameters
  // Spent on adding, converting and clearing so far, by all workers together.
  double busy_seconds() const { return busy_seconds_; }

 private:
  // A spin lock: it is held for microseconds, less than it takes to put a thread to sleep.
  struct alignas(64) ChunkLock {
    std::atomic<bool> is_held = false;
    void lock();
    void unlock() { is_held.store(false, std::memory_order_release); }
  };

  uint32_t add_range(int parameter, int64_t offset, const float* gradient, int64_t count);
  void record_addition(int parameter, uint32_t largest, double seconds);
  void convert_now(Range range);
  void clear_quanta(Range range);

  const StateLayout& layout_;
  World& world_;
  Workers& workers_;
  std::vector<int64_t> edges_;  // parameter i, with its padding, lies from edge i to edge i + 1
  std::vector<double> quantum_by_parameter_;
  std::vector<ParameterChunk> chunks_;
  Range summed_;
  AlignedArray<uint64_t> quanta_;
  std::vector<uint64_t*> targets_;  // by parameter: the word that its first element is added to
  std::vector<uint64_t> zeros_;
  AlignedArray<float> gradient_;
  std::vector<ChunkLock> chunk_locks_;
  std::vector<double> chunk_squares_;
  std::vector<double> tensor_squares_;
  std::vector<uint32_t> largest_;
  AlignedArray<uint64_t> totals_;
  std::atomic<uint64_t> digest_ = 0;
  std::atomic<int64_t> sealed_from_ = INT64_MAX;
  std::atomic<bool> holds_quanta_ = false;
  std::atomic<uint32_t> long_additions_ = 0;
  std::atomic<double> busy_seconds_ = 0;
};

// Gives every rank the values of all, where each has filled in its own and left the others zero.
template <class T>
void merge_across_ranks(World& world, std::vector<T>& values) {
  std::vector<uint64_t> words(values.size() * sizeof(T) / sizeof(uint64_t));
  std::memcpy(words.data(), values.data(), values.size() * sizeof(T));
  world.sum(words);
  std::memcpy(values.data(), words.data(), values.size() * sizeof(T));
}

}  // namespace lockstep::cpu
