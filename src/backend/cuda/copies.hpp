#pragma once

// Copies between arrays in device memory, which convert between floats on the way.

#include "backend/cuda/kernel.hpp"
#include "lockstep/compiler/schedule.hpp"

namespace lockstep::cuda {

// Side 0 of the loops is the source, and side 1 the target.
struct StridedCopy {
  StridedLoops loops;

  // From the elements of the view to a dense array.
  StridedCopy(const View& op, const std::string& layer) : loops(view_loops(op, layer)) {}
  StridedCopy reversed() const;

  void enqueue(cudaStream_t stream, const AnyArray& from, const AnyArray& to) const;
};

// Copies a whole array from one memory format to the same or the other.
void reformat(cudaStream_t stream, const Shape& shape, MemoryFormat from_format,
              const AnyArray& from, MemoryFormat to_format, const AnyArray& to);

// An operand in the dtype and memory format that a library needs: itself, or a copy in the scratch.
class Converted {
 public:
  Converted(const Operand& original, DType dtype, MemoryFormat format, Setup& setup);

  AnyArray array(const Context& ctx) const { return ctx.array(used_); }
  // For an input: makes the copy, if there is one, and returns array().
  AnyArray fetch(const Context& ctx) const;
  // For an output: copies array() back to the operand, if they differ.
  void put_back(const Context& ctx) const;

 private:
  bool is_copied() const {
    return used_.offset != original_.offset || used_.region != original_.region;
  }

  Operand original_;
  Operand used_;
};

}  // namespace lockstep::cuda
