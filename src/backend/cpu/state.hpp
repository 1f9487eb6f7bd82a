#pragma once

#include <array>
#include <functional>
#include <vector>

#include "backend/cpu/aligned_memory.hpp"
#include "backend/cpu/workers.hpp"
#include "lockstep/backend/state_layout.hpp"
#include "lockstep/backend/statistics.hpp"
#include "lockstep/graph/graph.hpp"
#include "lockstep/optim/optimizer.hpp"

namespace lockstep::cpu {

// A rank's part of a ModelState in aligned memory, and the optimizer's work on it. The
// constructor's arguments must outlive it.
class ResidentState {
 public:
  ResidentState(const ModelSpec& spec, const StateLayout& layout, World& world, Workers& workers);

  float* data(StateArray array) const { return arrays_[static_cast<int>(array)].data(); }
  float* own_parameters() const { return data(StateArray::parameters) + layout_.own().first; }
  std::byte* start_of(Region region) const;

  // `gradient` and `before` start at the rank's own parameters, as the slots and the average do.
  void update(const Update& update, const float* gradient, const uint64_t* totals);
  void swap_average();
  // For each parameter, `squares_before` and `squared_change`.
  std::vector<ParameterStatistics> changes_from(const float* before) const;

 private:
  // A chunk's place in each of the arrays that start at the rank's own parameters.
  struct OwnChunk {
    Range range;
    size_t parameter;
    int64_t element;  // its first, among all parameters
  };
  using TwoSums = std::array<double, 2>;

  void for_each_own_chunk(const std::function<void(const OwnChunk&, int64_t index)>& body) const;
  std::vector<TwoSums> sum_by_parameter(const std::function<TwoSums(const OwnChunk&)>& sums) const;
  std::vector<float> trust_ratios(const Update& update, const float* gradient) const;
  void gather_weights();

  const ModelSpec& spec_;
  const StateLayout& layout_;
  World& world_;
  Workers& workers_;
  AlignedArray<float> arrays_[std::size(state_arrays)];
  std::vector<ParameterChunk> chunks_;
  std::vector<RunningMoments> moments_;
};

}  // namespace lockstep::cpu
