#include "backend/cuda/accumulator.hpp"

#include <algorithm>
#include <vector>

#include "backend/cuda/step_kernels.hpp"
#include "lockstep/backend/sums.hpp"

namespace lockstep::cuda {
namespace {

constexpr int64_t total_bytes = total_words * sizeof(uint64_t);

int64_t padded_length(const ModelSpec& spec, int ranks) {
  const Range last = gradient_buckets(spec.parameter_floats, ranks).front();
  return last.first + last.count;
}

// The padding after the last tensor is zero with any quantum, so it takes the first. A model with
// no parameters still has padding.
int64_t quantum_count(const ModelSpec& spec) {
  return std::max<int64_t>(std::ssize(spec.parameters), 1);
}

std::vector<int32_t> parameters_by_chunk(const ModelSpec& spec, int64_t length) {
  std::vector<int32_t> parameters(ceil_div(length, floats_per_chunk));
  for (size_t i = 0; i < spec.parameters.size(); ++i) {
    const TensorSpec& parameter = spec.parameters[i];
    std::fill_n(parameters.begin() + parameter.offset / floats_per_chunk,
                ceil_div(parameter.size(), floats_per_chunk), static_cast<int32_t>(i));
  }
  return parameters;
}

}  // namespace

int64_t Accumulator::device_bytes(const ModelSpec& spec) {
  return bytes_of<uint64_t>(spec.parameter_floats) + bytes_of<float>(spec.parameter_floats) +
         bytes_of<int32_t>(spec.parameter_floats / floats_per_chunk) + spec.totals * total_bytes;
}

Accumulator::Accumulator(const ModelSpec& spec, int ranks, const Stream& stream, Wait wait,
                         Communicator& comm)
    : spec_(spec),
      ranks_(ranks),
      stream_(stream),
      wait_(std::move(wait)),
      comm_(comm),
      length_(padded_length(spec, ranks)),
      gradient_(Memory::on_device(bytes_of<float>(length_))),
      parameter_by_chunk_(
          Memory::on_device(bytes_of<int32_t>(ceil_div(length_, floats_per_chunk)))),
      quantum_by_parameter_(Memory::on_device(bytes_of<double>(quantum_count(spec)))),
      quantum_on_host_(Memory::pinned(quantum_by_parameter_.bytes())),
      largest_offset_(
          round_up(bytes_of<double>(square_parts(spec.parameter_floats)), alignment_bytes)),
      totals_offset_(largest_offset_ +
                     round_up(bytes_of<uint32_t>(std::ssize(spec.parameters)), alignment_bytes)),
      quanta_offset_(totals_offset_ + round_up(spec.totals * total_bytes, alignment_bytes)),
      sums_(Memory::on_device(quanta_offset_ + bytes_of<uint64_t>(length_))),
      sums_on_host_(Memory::pinned(totals_offset_ + spec.reported_totals * total_bytes)) {
  const std::vector<int32_t> parameters = parameters_by_chunk(spec, length_);
  stream_.upload(parameter_by_chunk_.as(), parameters.data(), parameter_by_chunk_.bytes());
  wait_(stream_);
}

void Accumulator::clear(const StepConstants& constants) {
  stream_.clear(sums_.as(), constants.sums_gradients ? sums_.bytes() : quanta_offset_);
  if (constants.sums_gradients) {
    // The last upload from this memory ended before fetch() did, or its pass was abandoned.
    for (int64_t i = 0; i < quantum_count(spec_); ++i) {
      quantum_on_host_.as<double>()[i] = constants.quantum(i);
    }
    stream_.upload(quantum_by_parameter_.as(), quantum_on_host_.as(), quantum_on_host_.bytes());
  }
}

void Accumulator::reduce_scatter(Range bucket) {
  comm_.reduce_scatter(quanta() + bucket.first, bucket.count / ranks_);
}

void Accumulator::convert(Range shard) {
  const QuantumTable table = {parameter_by_chunk_.as<int32_t>(), quantum_by_parameter()};
  convert_quanta(stream_, shard.first, shard.count, quanta(), table, gradient());
}

void Accumulator::all_gather(Range bucket) {
  comm_.all_gather(gradient() + bucket.first, bucket.count / ranks_);
}

void Accumulator::all_reduce_totals() {
  comm_.sum(totals(), spec_.totals * total_words);
}

// Without the padding, whose length depends on the number of ranks.
void Accumulator::sum_squares() {
  cuda::sum_squares(stream_, spec_.parameter_floats, gradient(), sums_.as<double>());
}

ReducerBackend::HostSums Accumulator::fetch() {
  stream_.download(sums_on_host_.as(), sums_.as(), sums_on_host_.bytes());
  wait_(stream_);
  return {sums_on_host_.as<uint64_t>(totals_offset_),
          sums_on_host_.as<uint32_t>(largest_offset_),
          {sums_on_host_.as<double>(), static_cast<size_t>(square_parts(spec_.parameter_floats))}};
}

}  // namespace lockstep::cuda
