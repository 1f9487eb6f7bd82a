#include "backend/cuda/tasks.hpp"

#include <memory>

#include "backend/cuda/copies.hpp"
#include "backend/cuda/state.hpp"
#include "backend/cuda/tuning.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::cuda {

Floats locate(const Operand& operand, std::byte* arena, const SharedArrays& shared) {
  if (operand.region != Region::arena) {
    return shared.state->locate(operand);
  }
  return {arena + operand.offset, operand.bytes(), operand.format};
}

Operand Preparation::scratch(const Shape& shape, DType format, Order order) {
  Operand operand = {.shape = shape,
                     .order = order,
                     .offset = end_of_scratch,
                     .format = format,
                     .narrow = format != DType::f32};
  end_of_scratch += round_up(operand.bytes(), alignment_bytes);
  return operand;
}

std::optional<AddGradient> Preparation::absorb_gradient(size_t output) {
  for (const size_t reader : readers_of(schedule, instruction, output)) {
    const auto* add = std::get_if<AddGradient>(&schedule.instructions[reader].op);
    if (add != nullptr && add->rows == 0 && !out(output).narrow) {
      absorbed[reader] = true;
      return *add;
    }
  }
  return {};
}

std::optional<AddMoments> Preparation::absorb_moments(size_t mean, size_t variance) {
  for (const size_t reader : readers_of(schedule, instruction, mean)) {
    const Instruction& later = schedule.instructions[reader];
    const auto* add = std::get_if<AddMoments>(&later.op);
    if (add != nullptr && same_place(later.inputs[1], out(variance))) {
      absorbed[reader] = true;
      return *add;
    }
  }
  return {};
}

Task prepare(const Literal& op, Preparation& at) {
  const auto values = std::make_shared<const Memory>(at.state.uploaded(op.tensor->bytes));
  return {[values, shape = at.out(0).shape](const Call& call) {
    reformat(call.stream, shape, Order::row_major, {values->as(), values->bytes()},
             Order::row_major, call.out(0));
  }};
}

Task prepare(const Reshape& /*op*/, Preparation& at) {
  fail("a reshape in layer {} reached the GPU without being lowered", at.instruction.layer);
}

}  // namespace lockstep::cuda
