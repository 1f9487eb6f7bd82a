#include "backend/cpu/program.hpp"

#include <algorithm>
#include <utility>

#include "backend/cpu/packed_weights.hpp"
#include "backend/cpu/simd.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/half.hpp"

namespace lockstep::cpu {
namespace {

Kernel kernel_for(const Instruction& instruction, PackedWeights& packed) {
  const auto make = [&]<class OpType>(const OpType& op) -> Kernel {
    if constexpr (IsAlias<OpType>) {
      fail("assign_strides left the {} of layer {}", op.name, instruction.layer);
    } else if constexpr (requires { make_kernel(op, instruction, packed); }) {
      return make_kernel(op, instruction, packed);
    } else {
      return make_kernel(op, instruction);
    }
  };
  return std::visit(make, instruction.op);
}

template <DType dtype>
void round_in_place(float* values, int64_t count) {
  vectorised([=] {
    for (int64_t i = 0; i < count; ++i) {
      values[i] = rounded_to(dtype, values[i]);
    }
  });
}

// Emulates half precision: the kernel computes in fp32, and its outputs are then rounded as
// Value::rounded_to says, so that they overflow and underflow as they would on a GPU.
Kernel with_rounding(Kernel kernel, const Instruction& instruction) {
  for (const Operand& output : instruction.outputs) {
    if (output.rounded_to == DType::f32) {
      continue;
    }
    const auto round =
        output.rounded_to == DType::bf16 ? round_in_place<DType::bf16> : round_in_place<DType::f16>;
    kernel.run = [run = std::move(kernel.run), round, &output](const Context& ctx) {
      run(ctx);
      ctx.share(output.size(), 1,
                [&](Piece piece) { round(ctx.at(output) + piece.first, piece.count()); });
    };
  }
  return kernel;
}

}  // namespace

CpuProgram::CpuProgram(Schedule schedule, BucketPlan buckets, PackedWeights& packed, int workers)
    : schedule_(std::move(schedule)), buckets_(std::move(buckets)), workers_(workers) {
  for (const Instruction& instruction : schedule_.instructions) {
    kernels_.push_back(with_rounding(kernel_for(instruction, packed), instruction));
    const Kernel& kernel = kernels_.back();
    scratch_bytes_ = std::max(scratch_bytes_, round_up(kernel.scratch_bytes, alignment_bytes));
    thread_bytes_ = std::max(thread_bytes_, round_up(kernel.thread_scratch_bytes, alignment_bytes));
  }
}

}  // namespace lockstep::cpu

lockstep::Footprint lockstep::cpu_footprint(Graph graph, const ModelSpec& spec, Sharding sharding,
                                            ProgramOptions options) {
  Schedule schedule = lower(std::move(graph), cpu::passes_for(options));
  BucketPlan buckets = plan_buckets(spec, sharding, buckets_of(spec, sharding, 1), schedule);
  cpu::PackedWeights packed(!options.recomputes);
  const cpu::CpuProgram program(std::move(schedule), std::move(buckets), packed, 1);
  Footprint footprint = {packed.bytes(), program.grain_bytes(), program.thread_bytes()};
  for (const Operand& input : program.schedule().inputs) {
    footprint.input_bytes += input.bytes();
  }
  return footprint;
}
