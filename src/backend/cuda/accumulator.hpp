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

  uint64_t* quanta() const { return sums_.as<uint64_t>(quanta_offset_); }
  float* gradient() const { return gradient_.as<float>(); }
  uint32_t* largest() const { return sums_.as<uint32_t>(largest_offset_); }
  uint64_t* totals() const { return sums_.as<uint64_t>(totals_offset_); }
  const double* quantum_by_parameter() const { return quantum_by_parameter_.as<double>(); }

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
  int64_t length_;  // padded, because NCCL needs shards of equal size
  Memory gradient_;
  Memory parameter_by_chunk_;
  Memory quantum_by_parameter_;
  Memory quantum_on_host_;
  // sums_ holds the partial sums of squares, the largest magnitudes, the totals, then the quanta,
  // so that one launch clears them all.
  int64_t largest_offset_;
  int64_t totals_offset_;
  int64_t quanta_offset_;
  Memory sums_;
  Memory sums_on_host_;  // as far as the reported totals
};

}  // namespace lockstep::cuda
