#pragma once

// A task is one instruction, made ready for the GPU. Everything about it that can change a bit
// (kernel, algorithm, grid) follows from the instruction's shapes alone.

#include <cuda_runtime_api.h>

#include <functional>
#include <optional>
#include <vector>

#include "backend/cuda/arrays.hpp"
#include "backend/cuda/runtime.hpp"
#include "lockstep/backend/device.hpp"

struct cublasContext;
struct cudnnContext;

namespace lockstep::cuda {

class ResidentState;

// Kernels read it from device memory, so that one captured graph serves every grain and step.
struct GrainConstants {
  StepConstants step;
  int64_t position = 0;
};

// What all workers share, in device memory.
struct SharedArrays {
  ResidentState* state = nullptr;
  uint64_t* accumulator = nullptr;
  uint64_t* totals = nullptr;
  uint32_t* largest = nullptr;
};

Floats locate(const Operand& operand, std::byte* arena, const SharedArrays& shared);

// One instruction on one worker.
struct Call {
  const Instruction& instruction;
  SharedArrays shared;
  const GrainConstants* grain;
  StatsScope stats;
  bool tf32;
  std::byte* arena;
  const Stream& stream;
  cublasContext* cublas;
  cudnnContext* cudnn;

  Floats floats(const Operand& operand) const { return locate(operand, arena, shared); }

  // Empty past the last one.
  Floats in(size_t i) const {
    return i < instruction.inputs.size() ? floats(instruction.inputs[i]) : Floats{};
  }
  Floats out(size_t i) const {
    return i < instruction.outputs.size() ? floats(instruction.outputs[i]) : Floats{};
  }
};

struct Task {
  std::function<void(const Call&)> enqueue;
  bool calls_library = false;  // such a task writes nothing but its outputs and its scratch
};

struct Preparation {
  const Instruction& instruction;
  ResidentState& state;
  cudnnContext* cudnn;
  bool tf32;
  int64_t end_of_scratch;  // starts at the end of the arena

  const Operand& in(size_t i) const { return instruction.inputs[i]; }
  const Operand& out(size_t i) const { return instruction.outputs[i]; }

  // Memory past the end of the arena, which lasts for this task.
  Operand scratch(const Shape& shape, DType dtype, MemoryFormat order = MemoryFormat::row_major);
  template <class T>
  Operand scratch_for(int64_t count) {
    return scratch({ceil_div(count * int64_t{sizeof(T)}, sizeof(float))}, DType::f32);
  }

  // The epilogue of this type whose first input is that output, if there is one.
  template <class OpType>
  std::optional<OpType> epilogue(int output) const {
    for (const Epilogue& fused : instruction.epilogues) {
      if (is_one_of<OpType>(fused.op) && fused.outputs[0] == output) {
        return std::get<OpType>(fused.op);
      }
    }
    return {};
  }
};

// The file with an op's kernel specialises this; without one, the linker names the op.
template <class OpType>
Task prepare(const OpType& op, Preparation& at);

// An AddGradient with `rows`.
Task prepare_gradient_rows(const AddGradient& op, Preparation& at);

}  // namespace lockstep::cuda
