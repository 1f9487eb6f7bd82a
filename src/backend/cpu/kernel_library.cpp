#include "backend/cpu/kernel_library.hpp"

#include <fstream>

#include "backend/cpu/conv.hpp"
#include "backend/cpu/emulated_half.hpp"
#include "backend/cpu/simd.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::cpu {
namespace {

std::string processor_model() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("model name") || line.starts_with("CPU part")) {
      return std::string(trimmed(line.substr(line.find(':') + 1)));
    }
  }
  return "unknown processor";
}

}  // namespace

std::string KernelLibrary::fingerprint() {
  return fmt::format("{}, {} lanes", processor_model(), simd_lanes());
}

Kernel KernelLibrary::kernel_for(const Instruction& instruction) {
  const auto make = [&]<class OpType>(const OpType& op) -> Kernel {
    if constexpr (IsAlias<OpType>) {
      fail("assign_strides left the {} of layer {}", op.name, instruction.layer);
    } else if constexpr (requires { make_kernel(op, instruction, packed_); }) {
      return make_kernel(op, instruction, packed_);
    } else {
      return make_kernel(op, instruction);
    }
  };
  return with_rounding(std::visit(make, instruction.op), instruction);
}

void KernelLibrary::parameters_changed() {
  packed_.parameters_changed();
}

void KernelLibrary::state_replaced() {
  packed_.all_changed();
}

void KernelLibrary::pack_weights(std::byte* parameters, std::byte* buffers, Workers& workers) {
  packed_.pack(parameters, buffers, workers);
}

}  // namespace lockstep::cpu
