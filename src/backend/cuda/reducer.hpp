#pragma once

#include <vector>

#include "backend/cuda/link.hpp"
#include "backend/cuda/runtime.hpp"
#include "lockstep/backend/device.hpp"

namespace lockstep::cuda {

// The order-independent sums of one model, and their way across the ranks. Everything but
// results() only puts work on the stream.
class Reducer {
 public:
  static int64_t device_bytes(const ModelSpec& spec);

  Reducer(const ModelSpec& spec, const World& world, const Stream& stream, Link& link);

  uint64_t* accumulator() const { return accumulator_.as<uint64_t>(); }
  int64_t parameter_floats() const { return parameter_floats_; }
  float* gradient() const { return gradient_.as<float>(); }
  uint32_t* largest() const { return reinterpret_cast<uint32_t*>(small_.as() + largest_offset_); }
  uint64_t* totals() const { return reinterpret_cast<uint64_t*>(small_.as() + totals_offset_); }

  // Runs of the flat parameters, last to first as the backward pass finishes them; at least one.
  // They follow from the model and the number of ranks, so a rank without grains has the same.
  const std::vector<Range>& buckets() const { return buckets_; }

  void begin(const StepConstants& constants);
  // Turns a bucket of the accumulator into the same gradient on every rank.
  void reduce(const Range& bucket);
  // After the last bucket: sums the totals, and sends what the host needs of them.
  void finish();
  // Once the stream has finished.
  StepSums results() const;

 private:
  int rank_;
  int ranks_;
  const Stream& stream_;
  Link& link_;
  int64_t parameter_floats_;
  int64_t tensors_;
  int64_t total_count_;
  int64_t reported_totals_;
  std::vector<Range> buckets_;
  StepConstants constants_;
  Memory accumulator_;
  Memory gradient_;
  // The parts of the gradient's sum of squares, the largest magnitudes, then the totals.
  int64_t largest_offset_;
  int64_t totals_offset_;
  Memory small_;
  Memory small_on_host_;  // as far as the reported totals
};

}  // namespace lockstep::cuda
