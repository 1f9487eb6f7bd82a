#pragma once

#include "backend/cuda/communicator.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/cuda/step_kernels.hpp"
#include "backend/reducer.hpp"

namespace lockstep::cuda {

// A rank's integer sums and gradient in device memory. Every call but fetch() only enqueues work,
// which the stream keeps in order. `spec` and `layout` must outlive the accumulator.
class Accumulator : public ReducerBackend {
 public:
  Accumulator(const ModelSpec& spec, const StateLayout& layout, int ranks, const Stream& stream,
              Wait wait, Communicator& comm);

  float* gradient() const { return gradient_.as<float>(); }  // of the rank's own parameters
  uint32_t* largest() const { return sums_.as<uint32_t>(largest_offset_); }
  const double* quantum_by_parameter() const { return quantum_by_parameter_.as<double>(); }

  void clear(const StepConstants& constants);

  Range summed() const override { return summed_; }
  uint64_t* quanta() const override { return sums_.as<uint64_t>(quanta_offset_); }
  uint64_t* totals() const override { return sums_.as<uint64_t>(totals_offset_); }
  void reduce_scatter(Range bucket) override;
  void convert(Range shard) override;
  void all_gather(Range bucket) override;
  void reduce(uint64_t* words, int64_t count, int owner) override {
    comm_.reduce(words, count, owner);
  }
  void add(uint64_t* sums, uint64_t* terms, int64_t count) override {
    add_words(stream_, count, sums, terms);
  }
  uint64_t* zeros(int64_t count) override;
  bool is_ready() override { return true; }
  void all_reduce_totals() override;
  void all_reduce_largest() override { comm_.max(largest(), std::ssize(spec_.parameters)); }
  void sum_squares() override;
  void add_to_digest(uint64_t* words, Range range) override;
  HostSums fetch() override;

 private:
  // Whether the ranks exchange converted shards. If not, sum_squares() converts the sums to floats.
  bool gathers_gradient() const { return ranks_ > 1 && !layout_.is_sharded(); }

  const ModelSpec& spec_;
  const StateLayout& layout_;
  int ranks_;
  const Stream& stream_;
  Wait wait_;
  Communicator& comm_;
  // Without sharding, both are padded, because NCCL needs shards of equal size.
  Range summed_;
  Range converted_;
  int64_t part_count_;
  Range own_parts_;
  Memory parts_;
  Memory part_squares_;
  Memory gradient_;
  Memory parameter_by_chunk_;
  Memory quantum_by_parameter_;
  Memory quantum_on_host_;
  Memory zeros_;
  // sums_ holds the tensors' sums of squares, the digest, the largest magnitudes, the totals, then
  // the quanta, so that one launch clears them all.
  int64_t digest_offset_;
  int64_t largest_offset_;
  int64_t totals_offset_;
  int64_t quanta_offset_;
  Memory sums_;
  Memory sums_on_host_;  // as far as the reported totals
};

}  // namespace lockstep::cuda
