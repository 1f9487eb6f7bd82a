#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "backend/cuda/arrays.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/cuda/step_kernels.hpp"
#include "lockstep/compiler/schedule.hpp"
#include "lockstep/graph/model_spec.hpp"
#include "lockstep/optim/optimizer.hpp"

namespace lockstep::cuda {

// A ModelState in device memory, with the tables that the update kernels need.
class ResidentState {
 public:
  static int64_t device_bytes(const ModelState& state);

  ResidentState(const ModelSpec& spec, const ModelState& state, const Stream& stream, Wait wait);

  // Refuses if the copies of weights that the schedule adds do not fit in the GPU's memory.
  void require_room_for_copies(const Schedule& schedule) const;
  // An operand may be weights in half precision, channels-last, or padded with zeros at the end of
  // each axis. All workers then read one copy, which is refreshed whenever the weights change.
  void keep_copy_for(const Operand& operand);
  AnyArray locate(const Operand& operand) const;

  float* parameters() const { return parameters_.as<float>(); }

  void store(ModelState& state) const;
  void replace(const ModelState& state);
  // These two only put work on the stream.
  void update(const Update& update, float* gradient, const uint64_t* totals);
  void swap_average();

  template <class T>
  Memory uploaded(const std::vector<T>& values) const {
    Memory memory = Memory::on_device(static_cast<int64_t>(values.size() * sizeof(T)));
    stream_.upload(memory.as(), values.data(), memory.bytes());
    wait_(stream_);
    return memory;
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
  void refill_copies();
  void update_run(const ParamGroup& run, const Update& update, float* gradient);
  AveragedArrays averaged_arrays() const;

  const Stream& stream_;
  Wait wait_;
  Memory parameters_;
  Memory buffers_;
  std::vector<Memory> slots_;
  Memory chunks_;
  Memory moments_;
  Memory average_;
  std::vector<TensorPart> parts_;
  Memory parts_on_device_;
  Memory part_squares_;
  std::map<std::pair<Region, int64_t>, Shape> shapes_;  // of the weights, by their byte offset
  std::map<CopyKey, WeightCopy> copies_;
  CapturedGraph refill_;  // null until it is needed, and when a copy has been added
};

}  // namespace lockstep::cuda
