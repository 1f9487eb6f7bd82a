#pragma once

#include <cstddef>
#include <functional>

#include "lockstep/backend/device.hpp"

namespace lockstep::cpu {

class Accumulator;
class PackedWeights;

// All that a kernel sees of the grain and the worker that runs it.
struct Frame {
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
  std::function<void(const Frame&)> run;
  int64_t scratch_bytes = 0;
};

// The instruction must outlive its kernel.
Kernel make_kernel(const MaxPool& op, const Instruction& instruction);
Kernel make_kernel(const MaxPoolGrad& op, const Instruction& instruction);
Kernel make_kernel(const BatchNorm& op, const Instruction& instruction);
Kernel make_kernel(const BatchNormGrad& op, const Instruction& instruction);
Kernel make_kernel(const MatMul& op, const Instruction& instruction, PackedWeights& packed);
Kernel make_kernel(const LayerNorm& op, const Instruction& instruction);
Kernel make_kernel(const LayerNormGrad& op, const Instruction& instruction);
Kernel make_kernel(const Softmax& op, const Instruction& instruction);
Kernel make_kernel(const SoftmaxGrad& op, const Instruction& instruction);
Kernel make_kernel(const Attention& op, const Instruction& instruction);
Kernel make_kernel(const AttentionGrad& op, const Instruction& instruction);
Kernel make_kernel(const NearestCode& op, const Instruction& instruction);
Kernel make_kernel(const NearestCodeGrad& op, const Instruction& instruction);
Kernel make_kernel(const Strided& op, const Instruction& instruction);
Kernel make_kernel(const StridedGrad& op, const Instruction& instruction);
Kernel make_kernel(const Concat& op, const Instruction& instruction);
Kernel make_kernel(const Gather& op, const Instruction& instruction);
Kernel make_kernel(const GatherGrad& op, const Instruction& instruction);
Kernel make_kernel(const Convert& op, const Instruction& instruction);
Kernel make_kernel(const Literal& op, const Instruction& instruction);
Kernel make_kernel(const Scheduled& op, const Instruction& instruction);
Kernel make_kernel(const CrossEntropy& op, const Instruction& instruction);
Kernel make_kernel(const CrossEntropyGrad& op, const Instruction& instruction);
Kernel make_kernel(const LossSeed& op, const Instruction& instruction);
Kernel make_kernel(const Elementwise& op, const Instruction& instruction);
Kernel make_kernel(const Sum& op, const Instruction& instruction);
Kernel make_kernel(const Relayout& op, const Instruction& instruction);
Kernel make_kernel(const DropoutMask& op, const Instruction& instruction);
Kernel make_kernel(const ActivationStats& op, const Instruction& instruction);
Kernel make_kernel(const AddGradient& op, const Instruction& instruction);
Kernel make_kernel(const AddTotal& op, const Instruction& instruction);
Kernel make_kernel(const AddMoments& op, const Instruction& instruction);

}  // namespace lockstep::cpu
