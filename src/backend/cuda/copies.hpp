#pragma once

// Copies between arrays in device memory, which convert between floats on the way.

#include "backend/cuda/tasks.hpp"
#include "lockstep/compiler/loops.hpp"

namespace lockstep::cuda {

// Side 0 of the loops is the source, and side 1 the target.
struct StridedCopy {
  StridedLoops loops;

  // From the places that `op` names to a dense array.
  StridedCopy(const View& op, const std::string& layer) : loops(view_loops(op, layer)) {}
  StridedCopy reversed() const;

  void enqueue(cudaStream_t stream, const Floats& from, const Floats& to) const;
};

// Copies a whole array from one memory order to the same or the other.
void reformat(cudaStream_t stream, const Shape& shape, MemoryFormat from_order, const Floats& from,
              MemoryFormat to_order, const Floats& to);

// An operand in the format and order that a library wants: itself, or a copy in the scratch.
class Staged {
 public:
  Staged(const Operand& home, DType dtype, MemoryFormat order, Preparation& at);

  Floats place(const Call& call) const { return call.floats(used_); }
  // The place, once it holds an input's values.
  Floats fetch(const Call& call) const;
  // Takes an output's values from the place.
  void put_back(const Call& call) const;

 private:
  bool is_copied() const { return used_.offset != home_.offset || used_.region != home_.region; }

  Operand home_;
  Operand used_;
};

}  // namespace lockstep::cuda
