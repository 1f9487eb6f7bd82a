#include "backend/cuda/reducer.hpp"

#include <cmath>
#include <numeric>

#include "backend/cuda/step_kernels.hpp"
#include "lockstep/backend/sums.hpp"

namespace lockstep::cuda {
namespace {

constexpr int64_t total_bytes = total_words * sizeof(uint64_t);

int64_t padded_floats(const std::vector<Range>& buckets) {
  return buckets.front().first + buckets.front().count;
}

}  // namespace

int64_t Reducer::device_bytes(const ModelSpec& spec) {
  return spec.parameter_floats * int64_t{sizeof(uint64_t) + sizeof(float)} +
         spec.totals * total_bytes;
}

Reducer::Reducer(const ModelSpec& spec, const World& world, const Stream& stream, Link& link)
    : rank_(world.rank()),
      ranks_(world.size()),
      stream_(stream),
      link_(link),
      parameter_floats_(spec.parameter_floats),
      tensors_(std::ssize(spec.parameters)),
      total_count_(spec.totals),
      reported_totals_(spec.reported_totals),
      buckets_(gradient_buckets(spec.parameter_floats, world.size())),
      accumulator_(Memory::on_device(padded_floats(buckets_) * int64_t{sizeof(uint64_t)})),
      gradient_(Memory::on_device(padded_floats(buckets_) * int64_t{sizeof(float)})),
      largest_offset_(
          round_up(square_parts(parameter_floats_) * int64_t{sizeof(double)}, alignment_bytes)),
      totals_offset_(largest_offset_ +
                     round_up(tensors_ * int64_t{sizeof(uint32_t)}, alignment_bytes)),
      small_(Memory::on_device(totals_offset_ + total_count_ * total_bytes)),
      small_on_host_(Memory::pinned(totals_offset_ + reported_totals_ * total_bytes)) {}

void Reducer::begin(const StepConstants& constants) {
  constants_ = constants;
  stream_.clear(small_.as(), small_.bytes());
  if (constants.sums_gradients) {
    stream_.clear(accumulator_.as(), accumulator_.bytes());
  }
}

void Reducer::reduce(const Range& bucket) {
  if (!constants_.sums_gradients) {
    return;
  }
  const int64_t piece = bucket.count / ranks_;
  const int64_t own = bucket.first + rank_ * piece;
  link_.reduce_scatter(accumulator() + bucket.first, piece);
  convert_quanta(stream_, piece, accumulator() + own, constants_.quantum, gradient() + own);
  link_.all_gather(gradient() + bucket.first, piece);
}

void Reducer::finish() {
  link_.sum(totals(), total_count_ * total_words);
  if (constants_.sums_gradients && tensors_ > 0) {
    link_.max(largest(), tensors_);
    // Without the buckets' padding, whose length depends on the ranks.
    sum_squares(stream_, parameter_floats_, gradient(), small_.as<double>());
  }
  stream_.download(small_on_host_.as(), small_.as(), small_on_host_.bytes());
}

StepSums Reducer::results() const {
  StepSums sums;
  const auto* words = reinterpret_cast<const uint64_t*>(small_on_host_.as() + totals_offset_);
  for (int64_t total = 0; total < reported_totals_; ++total) {
    sums.totals.push_back(read_total(words, total));
  }
  const auto* magnitudes = reinterpret_cast<const float*>(small_on_host_.as() + largest_offset_);
  sums.largest.assign(magnitudes, magnitudes + tensors_);
  // The parts are cut by the model's size alone, and added first to last.
  const double* parts = small_on_host_.as<double>();
  sums.gradient_norm =
      std::sqrt(std::accumulate(parts, parts + square_parts(parameter_floats_), 0.0));
  return sums;
}

}  // namespace lockstep::cuda
