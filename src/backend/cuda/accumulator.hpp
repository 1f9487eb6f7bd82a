#pragma once

#include "backend/cuda/communicator.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/reducer.hpp"

namespace lockstep::cuda {

// A rank's integer sums and gradient in device memory. Every call but fetch() only enqueues work,
// which the stream keeps in order. `spec` must outlive the accumulator.
class Accumulator : public ReducerBackend {
 public:
  static int64_t device_bytes(const ModelSpec& spec);

  Accumulator(const ModelSpec& spec, int ranks, const Stream& stream, Wait wait,
              Communicator& comm);

  uint64_t* quanta() const { return quanta_.as<uint64_t>(); }
  float* gradient() const { return gradient_.as<float>(); }
  uint32_t* largest() const { return small_.as<uint32_t>(largest_offset_); }
  uint64_t* totals() const { return small_.as<uint64_t>(totals_offset_); }

  void clear(const StepConstants& constants);

  int64_t array_length() const override { return length_; }
  void reduce_scatter(Range bucket) override;
  void convert(Range shard) override;
  void all_gather(Range bucket) override;
  bool is_ready() override { return true; }
  void all_reduce_totals() override;
  void all_reduce_largest() override { comm_.max(largest(), std::ssize(spec_.parameters)); }
  void sum_squares() override;
  HostSums fetch() override;

 private:
  const ModelSpec& spec_;
  int ranks_;
  const Stream& stream_;
  Wait wait_;
  Communicator& comm_;
  double quantum_ = 0;
  int64_t length_;  // padded, because NCCL needs shards of equal size
  Memory quanta_;
  Memory gradient_;
  // small_ holds the partial sums of squares, the largest magnitudes, then the totals.
  int64_t largest_offset_;
  int64_t totals_offset_;
  Memory small_;
  Memory small_on_host_;  // as far as the reported totals
};

}  // namespace lockstep::cuda
