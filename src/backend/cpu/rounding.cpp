#include "backend/cpu/rounding.hpp"

#include <utility>

#include "backend/cpu/vectorise.hpp"

namespace lockstep::cpu {
namespace {

template <DType format>
void round_in_place(float* values, int64_t count) {
  vectorised([=] {
    for (int64_t i = 0; i < count; ++i) {
      values[i] = rounded_to(format, values[i]);
    }
  });
}

}  // namespace

Kernel with_rounding(Kernel kernel, const Instruction& instruction) {
  for (const Operand& output : instruction.outputs) {
    if (output.format == DType::f32) {
      continue;
    }
    const auto round =
        output.format == DType::bf16 ? round_in_place<DType::bf16> : round_in_place<DType::f16>;
    kernel.run = [run = std::move(kernel.run), round, &output](const Frame& frame) {
      run(frame);
      round(frame.at(output), output.size());
    };
  }
  return kernel;
}

}  // namespace lockstep::cpu
