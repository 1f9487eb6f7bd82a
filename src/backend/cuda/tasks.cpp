#include "backend/cuda/tasks.hpp"

#include <memory>

#include "backend/cuda/copies.hpp"
#include "backend/cuda/state.hpp"

namespace lockstep::cuda {

Floats locate(const Operand& operand, std::byte* arena, const SharedArrays& shared) {
  if (operand.region != Region::arena) {
    return shared.state->locate(operand);
  }
  return {arena + operand.offset, operand.bytes(), operand.dtype};
}

Operand Preparation::scratch(const Shape& shape, DType dtype, MemoryFormat order) {
  Operand operand = {{shape, dtype, dense_strides(shape, order)}, Region::arena, end_of_scratch};
  end_of_scratch += round_up(operand.bytes(), alignment_bytes);
  return operand;
}

template <>
Task prepare(const Literal& op, Preparation& at) {
  const auto values = std::make_shared<const Memory>(at.state.uploaded(op.tensor->bytes));
  return {[values, shape = at.out(0).shape, dtype = op.tensor->dtype](const Call& call) {
    reformat(call.stream, shape, MemoryFormat::row_major, {values->as(), values->bytes(), dtype},
             MemoryFormat::row_major, call.out(0));
  }};
}

}  // namespace lockstep::cuda
