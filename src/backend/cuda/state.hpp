#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "backend/cuda/arrays.hpp"
#include "backend/cuda/communicator.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/cuda/step_kernels.hpp"
#include "lockstep/compiler/schedule.hpp"
#include "lockstep/graph/model_spec.hpp"
#include "lockstep/optim/optimizer.hpp"

namespace lockstep::cuda {

// A rank's part of a ModelState in device memory, with the tables that the update kernels need.
// `layout` must outlive it.
class ResidentState {
 public:
  ResidentState(const ModelSpec& spec, const StateLayout& layout, const Stream& stream, Wait wait,
                Communicator& comm);

  // Refuses if the copies of weights that the schedule adds do not fit in the GPU's memory.
  void require_room_for_copies(const Schedule& schedule) const;
  // An operand may be weights in half precision, channels-last, or padded with zeros at the end of
  // each axis. All workers then read one copy, which is refreshed whenever the weights change.
  void keep_copy_for(const Operand& operand);
  AnyArray locate(const Operand& operand) const;

  float* data(StateArray array) const { return arrays_[static_cast<int>(array)].as<float>(); }
  Array<float> own_parameters() const {
    return array_of(data(StateArray::parameters) + layout_.own().first, layout_.own().count);
  }

  void copy_out(StateArray array, int64_t offset, std::span<float> values) const;
  // The copies of the weights are stale until refresh_copies().
  void copy_in(StateArray array, int64_t offset, std::span<const float> values);
  void refresh_copies();
  // These two only put work on the stream, unless the state is sharded. `gradient` starts at the
  // rank's own parameters.
  void update(const Update& update, float* gradient, const uint64_t* totals);
  void swap_average();

  template <class T>
  Memory uploaded(const std::vector<T>& values) const {
    return cuda::uploaded(values, stream_, wait_);
  }

 private:
  using CopyKey = std::tuple<Region, int64_t, DType, MemoryFormat, Shape>;
  struct WeightCopy {
    Operand operand;
    Memory memory;
  };

  // The shape of the parameter or buffer, if the operand is a padded copy of it; else null.
  const Shape* unpadded_shape(const Operand& operand) const;
  CopyKey key_of(const Operand& operand) const;
  AnyArray master_of(const Operand& operand) const;
  void fill(const WeightCopy& copy) const;
  void spread_weights();
  UpdateArrays update_arrays(const ParamGroup& run, Range range, float* gradient) const;
  void apply_layerwise_rules(LayerwiseStage stage, const Update& update, float* gradient) const;
  AveragedArrays averaged_arrays() const;

  const StateLayout& layout_;
  const Stream& stream_;
  Wait wait_;
  Communicator& comm_;
  Memory arrays_[std::size(state_arrays)];
  Memory chunks_;
  Memory moments_;
  std::vector<TensorPart> parts_;
  Memory parts_on_device_;
  Memory part_squares_;
  std::map<std::pair<Region, int64_t>, Shape> shapes_;  // of the weights, by their byte offset
  std::map<CopyKey, WeightCopy> copies_;
  bool copies_are_stale_ = false;
  CapturedGraph refill_;  // null until it is needed, and when a copy has been added
};

}  // namespace lockstep::cuda
