#include "lockstep/backend/state_layout.hpp"

#include <algorithm>

namespace lockstep {
namespace {

// The edge of a chunk that is nearest to this element. Muon needs each of its matrices whole.
int64_t nearest_edge(const ModelSpec& spec, int64_t element) {
  const auto next = std::ranges::upper_bound(spec.parameters, element, {}, &TensorSpec::offset);
  if (next == spec.parameters.begin()) {
    return 0;
  }
  const TensorSpec& tensor = *(next - 1);
  const int64_t end = next == spec.parameters.end() ? spec.parameter_floats : next->offset;
  const int64_t step = tensor.is_muon_matrix ? end - tensor.offset : ParameterChunk::max_floats;
  const int64_t before = element - (element - tensor.offset) % step;
  const int64_t after = std::min(before + step, end);
  return element - before < after - element ? before : after;
}

}  // namespace

std::span<const float> values_of(const ModelState& state, StateArray array) {
  switch (array) {
    case StateArray::parameters:
      return state.parameters;
    case StateArray::buffers:
      return state.buffers;
    case StateArray::average:
      return state.average;
    default:
      const size_t slot = array == StateArray::first_slot ? 0 : 1;
      return slot < state.slots.size() ? state.slots[slot] : std::span<const float>();
  }
}

std::vector<ParameterChunk> parameter_chunks(const ModelSpec& spec) {
  std::vector<ParameterChunk> chunks;
  for (size_t i = 0; i < spec.parameters.size(); ++i) {
    const TensorSpec& tensor = spec.parameters[i];
    for (int64_t done = 0; done < tensor.size(); done += ParameterChunk::max_floats) {
      const int64_t count = std::min(ParameterChunk::max_floats, tensor.size() - done);
      chunks.push_back({{tensor.offset + done, count}, i});
    }
  }
  return chunks;
}

StateLayout::StateLayout(const ModelSpec& spec, const Options& options)
    : options_(options),
      buffer_floats_(spec.buffer_floats),
      average_floats_(options.has_average ? spec.average_floats : 0),
      edges_{0} {
  for (int64_t shard = 1; is_sharded() && shard < options.ranks; ++shard) {
    const Range even = even_range(spec.parameter_floats, options.ranks, shard);
    edges_.push_back(nearest_edge(spec, even.first));
  }
  edges_.push_back(spec.parameter_floats);
}

// Rank 0 has the last parameters. The backward pass then meets the owners in the order of a ring,
// in which each sum can set out right behind the one before it.
Range StateLayout::shard_of(int64_t rank) const {
  const auto end = edges_.rbegin() + rank;
  return {end[1], end[0] - end[1]};
}

int64_t StateLayout::rank_with_largest_shard() const {
  int64_t largest = 0;
  for (int64_t rank = 1; rank + 1 < std::ssize(edges_); ++rank) {
    largest = shard_of(rank).count > shard_of(largest).count ? rank : largest;
  }
  return largest;
}

Range StateLayout::own_chunks(const std::vector<ParameterChunk>& chunks) const {
  const auto index_at = [&](int64_t element) {
    const auto start = [](const ParameterChunk& chunk) { return chunk.range.first; };
    return std::ranges::lower_bound(chunks, element, {}, start) - chunks.begin();
  };
  return {index_at(own().first), index_at(own().end()) - index_at(own().first)};
}

int64_t StateLayout::floats(StateArray array) const {
  switch (array) {
    case StateArray::parameters:
      return edges_.back();
    case StateArray::buffers:
      return buffer_floats_;
    case StateArray::average:
      return average_floats_;
    default:
      return slots() > (array == StateArray::first_slot ? 0U : 1U) ? edges_.back() : 0;
  }
}

std::vector<Range> StateLayout::held(StateArray array) const {
  if (array == StateArray::parameters || array == StateArray::buffers || floats(array) == 0) {
    return {{0, floats(array)}};
  }
  // The average ends with the running statistics.
  return {own(), {edges_.back(), floats(array) - edges_.back()}};
}

int64_t StateLayout::held_floats(StateArray array) const {
  int64_t count = 0;
  for (const Range range : held(array)) {
    count += range.count;
  }
  return count;
}

int64_t StateLayout::device_bytes() const {
  const int64_t summed = sharding() == Sharding::full ? own().count : edges_.back();
  int64_t count = own().count + 2 * summed;
  for (const StateArray array : state_arrays) {
    count += held_floats(array);
  }
  return count * int64_t{sizeof(float)};
}

std::vector<StateLayout::Part> StateLayout::parts(StateArray array, Range range) const {
  std::vector<Part> parts;
  for (int64_t end = range.end(); end > range.first; end = parts.back().range.first) {
    int64_t first = std::max(range.first, end - Part::max_floats);
    int owner = 0;
    if (array != StateArray::buffers) {
      const auto edge = std::ranges::lower_bound(edges_, end);
      first = std::max(first, edge[-1]);
      owner = edge == edges_.end() ? 0 : static_cast<int>(edges_.end() - edge) - 1;
    }
    parts.push_back({{first, end - first}, owner});
  }
  return parts;
}

std::vector<RunningMoments> StateLayout::held_moments(const ModelSpec& spec) const {
  std::vector<RunningMoments> layers = spec.moments;
  for (RunningMoments& layer : layers) {
    layer.average_offset -= spec.parameter_floats - own().count;
  }
  return layers;
}

}  // namespace lockstep
