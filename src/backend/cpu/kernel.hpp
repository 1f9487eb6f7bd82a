#pragma once

#include <cstddef>
#include <functional>

#include "lockstep/backend/device.hpp"

namespace lockstep::cpu {

class Accumulator;
class PackedWeights;

// What a running kernel can access: its worker's memory, the grain's position and the step's sums.
struct Context {
  int worker = 0;
  std::byte* regions[3] = {};  // by Region
  std::byte* scratch = nullptr;
  const StepConstants* constants = nullptr;
  GrainSpan span;
  Accumulator* accumulator = nullptr;

  template <class T = float>
  T* at(const Operand& operand) const {
    return reinterpret_cast<T*>(regions[static_cast<int>(operand.region)] + operand.offset);
  }
};

// One instruction, ready to run on one thread. Workers run the same kernel side by side.
struct Kernel {
  std::function<void(const Context&)> run;
  int64_t scratch_bytes = 0;
};

// Each op specialises this, in the file with its kernel; a missing one is a link error that names
// the op. The instruction must outlive its kernel.
template <class OpType>
Kernel make_kernel(const OpType& op, const Instruction& instruction);

// The kernels that keep packed copies of their weights.
Kernel make_kernel(const MatMul& op, const Instruction& instruction, PackedWeights& packed);
Kernel make_kernel(const Conv& op, const Instruction& instruction, PackedWeights& packed);
Kernel make_kernel(const ConvInputGrad& op, const Instruction& instruction, PackedWeights& packed);

}  // namespace lockstep::cpu
