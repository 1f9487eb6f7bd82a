#pragma once

// A Kernel is one instruction, ready to enqueue as one or more launches. Everything that can change
// a bit (the code, the algorithm, the grid) depends only on the instruction's shapes.

#include <cuda_runtime_api.h>

#include <functional>
#include <optional>
#include <span>

#include "backend/cuda/arrays.hpp"
#include "backend/cuda/runtime.hpp"
#include "lockstep/backend/cuda/cuda.hpp"

struct cudnnContext;

namespace lockstep::cuda {

class CublasPlanner;
class CudnnPlanner;
class ResidentState;

// Kernels read these from device memory, so that one captured graph serves every grain and step.
struct GrainConstants {
  int64_t step = 0;
  float loss_seed = 1;
  int64_t position = 0;
  float batch_values[BatchValue::count] = {};
};

// What all workers share, in device memory.
struct SharedArrays {
  ResidentState* state = nullptr;
  uint64_t* quanta = nullptr;
  uint64_t* totals = nullptr;
  uint32_t* largest = nullptr;
  const double* quantum_by_parameter = nullptr;
  // A program's BucketPlan::window_origins. If there are any, they stand in for the quanta.
  std::span<const int64_t> window_origins = {};
};

AnyArray locate(const Operand& operand, std::byte* arena, const SharedArrays& shared);

// What a kernel can access while it is enqueued on one worker.
struct Context {
  const Instruction& instruction;
  SharedArrays shared;
  const GrainConstants* grain;
  StatsScope stats;
  std::byte* arena;
  const Stream& stream;
  void* cublas_workspace;
  cudnnContext* cudnn;

  // For a kernel that runs another op's kernel as one of its steps.
  Context for_instruction(const Instruction& step) const {
    return {step, shared, grain, stats, arena, stream, cublas_workspace, cudnn};
  }

  AnyArray array(const Operand& operand) const { return locate(operand, arena, shared); }

  uint64_t* quanta_of(const AddGradient& op) const {
    if (shared.window_origins.empty()) {
      return shared.quanta + op.offset;
    }
    return reinterpret_cast<uint64_t*>(
        arena + (shared.window_origins[op.parameter] + bytes_of<uint64_t>(op.offset)));
  }

  // These return an empty array for an absent operand.
  AnyArray in(size_t i) const {
    return i < instruction.inputs.size() ? array(instruction.inputs[i]) : AnyArray{};
  }
  AnyArray out(size_t i) const {
    return i < instruction.outputs.size() ? array(instruction.outputs[i]) : AnyArray{};
  }
};

struct Kernel {
  std::function<void(const Context&)> enqueue;
  bool calls_library = false;  // if so, it may write only its outputs and its scratch
};

// What make_kernel() can access, once, when the program is compiled.
struct Setup {
  const Instruction& instruction;
  ResidentState& state;
  CudnnPlanner& planner;
  cudnnContext* cudnn;
  CublasPlanner& cublas;
  bool tf32;
  FastPaths paths;
  int64_t end_of_scratch;              // starts at the end of the arena
  std::vector<KernelPlan> plans = {};  // a kernel adds one for each library problem and fallback

  // As in Context. The caller takes over the step's plans and its end of the scratch.
  Setup for_instruction(const Instruction& step) const {
    return {step, state, planner, cudnn, cublas, tf32, paths, end_of_scratch};
  }

  const Operand& in(size_t i) const { return instruction.inputs[i]; }
  const Operand& out(size_t i) const { return instruction.outputs[i]; }

  // Memory past the end of the arena, valid while this kernel runs.
  Operand scratch(const Shape& shape, DType dtype, MemoryFormat format = MemoryFormat::row_major);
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

// Each op specialises this beside its kernel; a missing one is a link error that names the op.
template <class OpType>
Kernel make_kernel(const OpType& op, Setup& setup);

// An AddGradient with `rows`.
Kernel gradient_rows_kernel(const AddGradient& op, Setup& setup);

}  // namespace lockstep::cuda
