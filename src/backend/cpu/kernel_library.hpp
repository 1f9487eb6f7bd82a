#pragma once

#include <string>

#include "backend/cpu/kernel.hpp"
#include "backend/cpu/packed_weights.hpp"

namespace lockstep::cpu {

// Makes the kernel of any instruction, and keeps the copies of the weights that kernels share. It
// must outlive them.
class KernelLibrary {
 public:
  // All about the kernels that can change a bit.
  static std::string fingerprint();

  Kernel kernel_for(const Instruction& instruction);

  void parameters_changed();
  // The buffers too, with the frozen weights among them.
  void state_replaced();
  // Brings the copies up to date: once a step, not once a grain.
  void pack_weights(std::byte* parameters, std::byte* buffers, Workers& workers);
  int64_t packed_bytes() const { return packed_.bytes(); }

 private:
  PackedWeights packed_;
};

}  // namespace lockstep::cpu
