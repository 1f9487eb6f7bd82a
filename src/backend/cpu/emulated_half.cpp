#include "backend/cpu/emulated_half.hpp"

#include <utility>

#include "backend/cpu/vectorise.hpp"
#include "lockstep/core/half.hpp"

namespace lockstep::cpu {
namespace {

template <DType dtype>
void round_in_place(float* values, int64_t count) {
  vectorised([=] {
    for (int64_t i = 0; i < count; ++i) {
      values[i] = rounded_to(dtype, values[i]);
    }
  });
}

}  // namespace

Kernel with_rounding(Kernel kernel, const Instruction& instruction) {
  for (const Operand& output : instruction.outputs) {
    if (output.rounded_to == DType::f32) {
      continue;
    }
    const auto round =
        output.rounded_to == DType::bf16 ? round_in_place<DType::bf16> : round_in_place<DType::f16>;
    kernel.run = [run = std::move(kernel.run), round, &output](const Frame& frame) {
      run(frame);
      round(frame.at(output), output.size());
    };
  }
  return kernel;
}

}  // namespace lockstep::cpu
