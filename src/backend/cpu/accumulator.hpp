#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "backend/cpu/aligned_memory.hpp"
#include "backend/cpu/workers.hpp"
#include "lockstep/backend/device.hpp"
#include "lockstep/comm/world.hpp"

namespace lockstep::cpu {

// A rank's integer sums, which all its workers add to.
class Accumulator {
 public:
  // The unit of locking and of sharing a pass among workers. It stays in a core's cache.
  static constexpr int64_t chunk_floats = 16384;

  explicit Accumulator(const ModelSpec& spec);

  void clear(const StepConstants& constants, Workers& workers);

  // `place` may begin anywhere in its parameter.
  void add_gradient(const AddGradient& place, const float* gradient, int64_t count);
  // Row i of `gradient` belongs to row rows[i] of the parameter. The others' gradient is zero.
  void add_rows(const AddGradient& place, std::span<const int32_t> rows, const float* gradient,
                int64_t width);

  // For add_to_total() and add_moments().
  auto word_adder() {
    return [words = totals_.data()](int64_t word, uint64_t amount) {
      std::atomic_ref(words[word]).fetch_add(amount, std::memory_order_relaxed);
    };
  }

  // For the Exchange. From now on, an addition to this bucket or to any float after it fails.
  std::span<uint64_t> seal(Range bucket);
  // Turns sums that hold all ranks' quanta into their part of gradient().
  void convert(Range piece);
  float* gradient() { return gradient_.data(); }

  // Collective, after the Exchange. Then every rank has the same gradient() and totals().
  StepSums reduce(World& world, Workers& workers);

  const uint64_t* totals() const { return totals_.data(); }
  // Spent on adding, converting and clearing so far, by all workers together.
  double busy_seconds() const { return busy_seconds_; }

 private:
  // Held for microseconds, which is less than it takes to put a thread to sleep.
  struct alignas(64) ChunkLock {
    std::atomic<bool> is_held = false;
    void lock();
    void unlock() { is_held.store(false, std::memory_order_release); }
  };

  uint32_t add_run(int64_t offset, const float* gradient, int64_t count);
  void note_addition(int parameter, uint32_t largest, double seconds);
  double finish_gradient(bool converts, Workers& workers);

  StepConstants constants_;
  AlignedArray<uint64_t> quanta_;
  AlignedArray<float> gradient_;
  std::vector<ChunkLock> chunk_locks_;
  std::vector<double> chunk_squares_;
  std::vector<uint32_t> largest_;
  std::vector<uint64_t> totals_;
  int64_t reported_totals_;
  std::atomic<int64_t> sealed_from_ = INT64_MAX;
  std::atomic<bool> holds_quanta_ = false;
  std::atomic<uint32_t> long_runs_ = 0;
  std::atomic<double> busy_seconds_ = 0;
};

}  // namespace lockstep::cpu
