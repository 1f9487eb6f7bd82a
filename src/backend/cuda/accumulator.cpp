#include "backend/cuda/accumulator.hpp"

#include "backend/cuda/step_kernels.hpp"
#include "lockstep/backend/sums.hpp"

namespace lockstep::cuda {
namespace {

constexpr int64_t total_bytes = total_words * sizeof(uint64_t);

int64_t padded_length(const ModelSpec& spec, int ranks) {
  const Range last = gradient_buckets(spec.parameter_floats, ranks).front();
  return last.first + last.count;
}

}  // namespace

int64_t Accumulator::device_bytes(const ModelSpec& spec) {
  return bytes_of<uint64_t>(spec.parameter_floats) + bytes_of<float>(spec.parameter_floats) +
         spec.totals * total_bytes;
}

Accumulator::Accumulator(const ModelSpec& spec, int ranks, const Stream& stream, Wait wait,
                         Communicator& comm)
    : spec_(spec),
      ranks_(ranks),
      stream_(stream),
      wait_(std::move(wait)),
      comm_(comm),
      length_(padded_length(spec, ranks)),
      quanta_(Memory::on_device(bytes_of<uint64_t>(length_))),
      gradient_(Memory::on_device(bytes_of<float>(length_))),
      largest_offset_(
          round_up(bytes_of<double>(square_parts(spec.parameter_floats)), alignment_bytes)),
      totals_offset_(largest_offset_ +
                     round_up(bytes_of<uint32_t>(std::ssize(spec.parameters)), alignment_bytes)),
      small_(Memory::on_device(totals_offset_ + spec.totals * total_bytes)),
      small_on_host_(Memory::pinned(totals_offset_ + spec.reported_totals * total_bytes)) {}

void Accumulator::clear(const StepConstants& constants) {
  quantum_ = constants.quantum;
  stream_.clear(small_.as(), small_.bytes());
  if (constants.sums_gradients) {
    stream_.clear(quanta_.as(), quanta_.bytes());
  }
}

void Accumulator::reduce_scatter(Range bucket) {
  comm_.reduce_scatter(quanta() + bucket.first, bucket.count / ranks_);
}

void Accumulator::convert(Range shard) {
  convert_quanta(stream_, shard.count, quanta() + shard.first, quantum_, gradient() + shard.first);
}

void Accumulator::all_gather(Range bucket) {
  comm_.all_gather(gradient() + bucket.first, bucket.count / ranks_);
}

void Accumulator::all_reduce_totals() {
  comm_.sum(totals(), spec_.totals * total_words);
}

// Without the padding, whose length depends on the number of ranks.
void Accumulator::sum_squares() {
  cuda::sum_squares(stream_, spec_.parameter_floats, gradient(), small_.as<double>());
}

ReducerBackend::HostSums Accumulator::fetch() {
  stream_.download(small_on_host_.as(), small_.as(), small_on_host_.bytes());
  wait_(stream_);
  return {small_on_host_.as<uint64_t>(totals_offset_),
          small_on_host_.as<uint32_t>(largest_offset_),
          {small_on_host_.as<double>(), static_cast<size_t>(square_parts(spec_.parameter_floats))}};
}

}  // namespace lockstep::cuda
