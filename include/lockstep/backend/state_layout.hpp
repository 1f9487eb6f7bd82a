#pragma once

#include <cstdint>
#include <vector>

#include "lockstep/comm/world.hpp"
#include "lockstep/graph/model_spec.hpp"

namespace lockstep {

// The flat arrays of a ModelState.
enum class StateArray { parameters, buffers, average, first_slot, second_slot };

inline constexpr StateArray state_arrays[] = {StateArray::parameters, StateArray::buffers,
                                              StateArray::average, StateArray::first_slot,
                                              StateArray::second_slot};

constexpr StateArray slot_array(size_t slot) {
  return slot == 0 ? StateArray::first_slot : StateArray::second_slot;
}

// Empty for a slot that the state does not have.
std::span<const float> values_of(const ModelState& state, StateArray array);

// What a rank keeps for only its own shard of the parameters. It always has all the weights, which
// the kernels read, and gets the other shards from their owners after each update.
enum class Sharding {
  none,
  state,  // the optimizer's slots, the average and the gradient
  full,   // the integer sums too, which then cross the ranks after every grain
};

// A part of one parameter. Every sum of floats over a parameter is taken by chunks, and then over
// the chunks in order. Their edges follow from the spec alone, and shards are cut only between
// them.
struct ParameterChunk {
  static constexpr int64_t max_floats = 16384;
  Range range;  // without the tensor's padding
  size_t parameter;
};

std::vector<ParameterChunk> parameter_chunks(const ModelSpec& spec);

// How a model's state lies on the ranks, and which of it this one holds. It changes no bit.
class StateLayout {
 public:
  struct Options {
    size_t slots = 0;
    bool has_average = false;
    Sharding sharding = Sharding::none;
    int64_t ranks = 1;
    int64_t rank = 0;
  };

  // A range of an array, and the rank that owns it.
  struct Part {
    static constexpr int64_t max_floats = 1 << 22;
    Range range;
    int owner;
  };

  StateLayout() = default;
  StateLayout(const ModelSpec& spec, const Options& options);

  size_t slots() const { return options_.slots; }
  bool has_average() const { return options_.has_average; }
  Sharding sharding() const { return options_.sharding; }
  bool is_sharded() const { return options_.sharding != Sharding::none; }

  // The parameters that this rank updates: its shard, which may be empty, or else all.
  Range own() const { return shard_of(is_sharded() ? options_.rank : 0); }
  int64_t rank_with_largest_shard() const;
  // The own chunks, as a range of indices into parameter_chunks().
  Range own_chunks(const std::vector<ParameterChunk>& chunks) const;

  // Of the whole array; 0 if the state has none.
  int64_t floats(StateArray array) const;
  // The ranges of the array that this rank stores, end to end.
  std::vector<Range> held(StateArray array) const;
  int64_t held_floats(StateArray array) const;
  // The held arrays, with the integer sums and the gradient.
  int64_t device_bytes() const;
  // Cuts a range of the array into parts, last to first. What is in no shard belongs to rank 0.
  std::vector<Part> parts(StateArray array, Range range) const;

  // The spec's layers, with their offsets into the average as this rank stores it.
  std::vector<RunningMoments> held_moments(const ModelSpec& spec) const;

 private:
  Range shard_of(int64_t rank) const;

  Options options_;
  int64_t buffer_floats_ = 0;
  int64_t average_floats_ = 0;
  std::vector<int64_t> edges_ = {0, 0};  // of the shards, ascending
};

}  // namespace lockstep
