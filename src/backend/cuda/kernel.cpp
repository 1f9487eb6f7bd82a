#include "backend/cuda/kernel.hpp"

#include <memory>

#include "backend/cuda/copies.hpp"
#include "backend/cuda/state.hpp"

namespace lockstep::cuda {

AnyArray locate(const Operand& operand, std::byte* arena, const SharedArrays& shared) {
  if (operand.region != Region::arena) {
    return shared.state->locate(operand);
  }
  return {arena + operand.offset, operand.bytes(), operand.dtype};
}

Operand Setup::scratch(const Shape& shape, DType dtype, MemoryFormat format) {
  Operand operand = {{shape, dtype, dense_strides(shape, format)}, Region::arena, end_of_scratch};
  end_of_scratch += round_up(operand.bytes(), alignment_bytes);
  return operand;
}

template <>
Kernel make_kernel(const Literal& op, Setup& setup) {
  const auto values = std::make_shared<const Memory>(setup.state.uploaded(op.tensor->bytes));
  return {[values, shape = setup.out(0).shape, dtype = op.tensor->dtype](const Context& ctx) {
    reformat(ctx.stream, shape, MemoryFormat::row_major, {values->as(), values->bytes(), dtype},
             MemoryFormat::row_major, ctx.out(0));
  }};
}

}  // namespace lockstep::cuda
