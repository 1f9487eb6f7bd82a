#pragma once

#include <vector>

#include "backend/cpu/aligned_memory.hpp"
#include "backend/cpu/workers.hpp"
#include "lockstep/comm/world.hpp"
#include "lockstep/graph/graph.hpp"
#include "lockstep/graph/model_spec.hpp"
#include "lockstep/optim/optimizer.hpp"

namespace lockstep::cpu {

// A ModelState in aligned memory, and the optimizer's work on it. `spec` must outlive it.
class ResidentState {
 public:
  ResidentState(const ModelSpec& spec, const ModelState& state, Workers& workers);

  float* parameters() const { return parameters_.data(); }
  std::byte* start_of(Region region) const;

  void store(ModelState& state) const;
  void replace(const ModelState& state);
  void update(const Update& update, const float* gradient, const uint64_t* totals);
  void swap_average();

 private:
  // A part of one parameter tensor, which one worker updates. Its edges follow from the spec alone.
  struct Chunk {
    Range range;
    size_t parameter;
  };

  std::vector<float> trust_ratios(const Update& update, const float* gradient) const;

  const ModelSpec& spec_;
  Workers& workers_;
  AlignedArray<float> parameters_;
  AlignedArray<float> buffers_;
  AlignedArray<float> slots_[2];
  size_t slot_count_;
  AlignedArray<float> average_;
  std::vector<Chunk> chunks_;
};

}  // namespace lockstep::cpu
