#include "backend/cuda/accumulator.hpp"

#include <algorithm>
#include <vector>

#include "lockstep/backend/sums.hpp"

namespace lockstep::cuda {
namespace {

constexpr int64_t total_bytes = total_words * sizeof(uint64_t);

Range converted_range(const ModelSpec& spec, const StateLayout& layout, int ranks) {
  return layout.is_sharded() ? layout.own()
                             : Range{0, gradient_buckets(spec.parameter_floats, ranks)[0].end()};
}

Range summed_range(const ModelSpec& spec, const StateLayout& layout, int ranks) {
  return layout.sharding() == Sharding::state ? Range{0, spec.parameter_floats}
                                              : converted_range(spec, layout, ranks);
}

// The padding after the last tensor is zero with any quantum, so it takes the first. A model with
// no parameters still has padding.
int64_t quantum_count(const ModelSpec& spec) {
  return std::max<int64_t>(std::ssize(spec.parameters), 1);
}

std::vector<int32_t> parameters_by_chunk(const ModelSpec& spec, int64_t floats) {
  std::vector<int32_t> parameters(floats / floats_per_chunk);
  for (size_t i = 0; i < spec.parameters.size(); ++i) {
    const TensorSpec& parameter = spec.parameters[i];
    std::fill_n(parameters.begin() + parameter.offset / floats_per_chunk,
                ceil_div(parameter.size(), floats_per_chunk), static_cast<int32_t>(i));
  }
  return parameters;
}

}  // namespace

Accumulator::Accumulator(const ModelSpec& spec, const StateLayout& layout, int ranks,
                         const Stream& stream, Wait wait, Communicator& comm)
    : spec_(spec),
      layout_(layout),
      ranks_(ranks),
      stream_(stream),
      wait_(std::move(wait)),
      comm_(comm),
      summed_(summed_range(spec, layout, ranks)),
      converted_(converted_range(spec, layout, ranks)),
      part_count_(std::ssize(parameter_chunks(spec))),
      own_parts_(layout.own_chunks(parameter_chunks(spec))),
      parts_(uploaded(tensor_parts(spec, layout), stream, wait_)),
      part_squares_(Memory::on_device(bytes_of<double>(part_count_))),
      gradient_(Memory::on_device(bytes_of<float>(converted_.count))),
      quantum_by_parameter_(Memory::on_device(bytes_of<double>(quantum_count(spec)))),
      quantum_on_host_(Memory::pinned(quantum_by_parameter_.bytes())),
      digest_offset_(bytes_of<double>(std::ssize(spec.parameters))),
      largest_offset_(round_up(digest_offset_ + bytes_of<uint64_t>(1), alignment_bytes)),
      totals_offset_(largest_offset_ +
                     round_up(bytes_of<uint32_t>(std::ssize(spec.parameters)), alignment_bytes)),
      quanta_offset_(totals_offset_ + round_up(spec.totals * total_bytes, alignment_bytes)),
      sums_(Memory::on_device(quanta_offset_ + bytes_of<uint64_t>(summed_.count))),
      sums_on_host_(Memory::pinned(totals_offset_ + spec.reported_totals * total_bytes)) {
  if (gathers_gradient()) {
    parameter_by_chunk_ = uploaded(parameters_by_chunk(spec, converted_.count), stream, wait_);
  } else {
    // The update reads the padding between tensors, which sum_squares() never writes.
    stream_.clear(gradient_.as(), gradient_.bytes());
  }
  if (layout.sharding() == Sharding::full) {
    zeros_ = Memory::on_device(
        bytes_of<uint64_t>(std::min(spec.parameter_floats, StateLayout::Part::max_floats)));
  }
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
  if (gathers_gradient()) {
    const QuantumTable table = {parameter_by_chunk_.as<int32_t>() + shard.first / floats_per_chunk,
                                quantum_by_parameter()};
    convert_quanta(stream_, shard.count, quanta() + shard.first, table, gradient() + shard.first);
  }
}

void Accumulator::all_gather(Range bucket) {
  comm_.all_gather(gradient() + bucket.first, bucket.count / ranks_);
}

void Accumulator::all_reduce_totals() {
  comm_.sum(totals(), spec_.totals * total_words);
}

uint64_t* Accumulator::zeros(int64_t count) {
  stream_.clear(zeros_.as(), bytes_of<uint64_t>(count));
  return zeros_.as<uint64_t>();
}

void Accumulator::sum_squares() {
  const Range own = layout_.own();
  UnconvertedSums from;
  if (!gathers_gradient()) {
    from = {array_of(quanta() + (own.first - summed_.first), own.count), quantum_by_parameter()};
  }
  if (layout_.is_sharded()) {
    stream_.clear(part_squares_.as(), part_squares_.bytes());
  }
  cuda::sum_squares(stream_, own_parts_, parts_.as<TensorPart>(), from,
                    array_of(gradient(), own.count), part_squares_.as<double>());
  if (layout_.is_sharded()) {
    comm_.merge(part_squares_.as<double>(), part_count_);
  }
  sum_by_tensor(stream_, part_count_, parts_.as<TensorPart>(), part_squares_.as<double>(),
                sums_.as<double>());
}

void Accumulator::add_to_digest(uint64_t* words, Range range) {
  cuda::add_to_digest(stream_, range.first, range.count, words, sums_.as<uint64_t>(digest_offset_));
}

ReducerBackend::HostSums Accumulator::fetch() {
  stream_.download(sums_on_host_.as(), sums_.as(), sums_on_host_.bytes());
  wait_(stream_);
  return {sums_on_host_.as<uint64_t>(totals_offset_), sums_on_host_.as<uint32_t>(largest_offset_),
          sums_on_host_.as<double>(), *sums_on_host_.as<uint64_t>(digest_offset_)};
}

}  // namespace lockstep::cuda
