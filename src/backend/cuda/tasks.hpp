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
  std::function<void(const Call&)> enqueue;  // empty if another task does its work
  bool calls_library = false;  // such a task writes nothing but its outputs and its scratch
};

struct Preparation {
  const Schedule& schedule;
  const Instruction& instruction;
  ResidentState& state;
  cudnnContext* cudnn;
  bool tf32;
  std::vector<bool>& absorbed;  // for each instruction: an earlier task does its work
  int64_t end_of_scratch = schedule.arena_bytes;

  const Operand& in(size_t i) const { return instruction.inputs[i]; }
  const Operand& out(size_t i) const { return instruction.outputs[i]; }

  // Memory past the end of the arena, which lasts for this task.
  Operand scratch(const Shape& shape, DType format, Order order = Order::row_major);
  template <class T>
  Operand scratch_for(int64_t count) {
    return scratch({ceil_div(count * int64_t{sizeof(T)}, sizeof(float))}, DType::f32);
  }

  // Takes over a later AddGradient or AddMoments of this output, if there is one.
  std::optional<AddGradient> absorb_gradient(size_t output);
  std::optional<AddMoments> absorb_moments(size_t mean, size_t variance);
};

// tasks.cpp
Task prepare(const Literal& op, Preparation& at);
Task prepare(const Reshape& op, Preparation& at);

// products.cpp and convolutions.cpp
Task prepare(const MatMul& op, Preparation& at);
Task prepare(const Conv& op, Preparation& at);
Task prepare(const ConvInputGrad& op, Preparation& at);
Task prepare(const ConvWeightGrad& op, Preparation& at);

// attention.cu
Task prepare(const Attention& op, Preparation& at);
Task prepare(const AttentionGrad& op, Preparation& at);

// maps.cu
Task prepare(const Elementwise& op, Preparation& at);
Task prepare(const Convert& op, Preparation& at);
Task prepare(const LossSeed& op, Preparation& at);
Task prepare(const Scheduled& op, Preparation& at);
Task prepare(const DropoutMask& op, Preparation& at);

// copies.cu
Task prepare(const Strided& op, Preparation& at);
Task prepare(const StridedGrad& op, Preparation& at);
Task prepare(const Concat& op, Preparation& at);
Task prepare(const Relayout& op, Preparation& at);

// gathers.cu
Task prepare(const Gather& op, Preparation& at);
Task prepare(const GatherGrad& op, Preparation& at);
Task prepare_gradient_rows(const AddGradient& op, Preparation& at);

// pools.cu
Task prepare(const MaxPool& op, Preparation& at);
Task prepare(const MaxPoolGrad& op, Preparation& at);

// sums.cu
Task prepare(const Sum& op, Preparation& at);
Task prepare(const ActivationStats& op, Preparation& at);

// batch_norm.cu and layer_norm.cu
Task prepare(const BatchNorm& op, Preparation& at);
Task prepare(const BatchNormGrad& op, Preparation& at);
Task prepare(const LayerNorm& op, Preparation& at);
Task prepare(const LayerNormGrad& op, Preparation& at);

// softmax.cu
Task prepare(const Softmax& op, Preparation& at);
Task prepare(const SoftmaxGrad& op, Preparation& at);
Task prepare(const CrossEntropy& op, Preparation& at);
Task prepare(const CrossEntropyGrad& op, Preparation& at);

// codes.cu
Task prepare(const NearestCode& op, Preparation& at);
Task prepare(const NearestCodeGrad& op, Preparation& at);

// step_kernels.cu
Task prepare(const AddGradient& op, Preparation& at);
Task prepare(const AddTotal& op, Preparation& at);
Task prepare(const AddMoments& op, Preparation& at);

}  // namespace lockstep::cuda
