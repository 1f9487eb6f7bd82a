#include "backend/cpu/program.hpp"

#include <algorithm>

#include "backend/cpu/passes.hpp"
#include "lockstep/backend/cpu/cpu.hpp"

namespace lockstep {

cpu::CpuProgram::CpuProgram(Schedule schedule, const ModelSpec& spec, KernelLibrary& library,
                            int workers)
    : schedule_(std::move(schedule)), workers_(workers), open_ends_(schedule_.instructions.size()) {
  for (const Instruction& instruction : schedule_.instructions) {
    kernels_.push_back(library.kernel_for(instruction));
    scratch_bytes_ = std::max(scratch_bytes_, kernels_.back().scratch_bytes);
  }
  int64_t open_end = 0;
  for (int64_t at = std::ssize(open_ends_) - 1; at >= 0; --at) {
    open_ends_[at] = open_end;
    for (const int index : accumulated_parameters(schedule_.instructions[at])) {
      const TensorSpec& parameter = spec.parameters.at(index);
      open_end = std::max(open_end, parameter.offset + parameter.size());
    }
  }
}

int64_t cpu::CpuProgram::default_grains_in_flight() const {
  return cpu_grains_per_worker * workers_;
}

CpuFootprint cpu_footprint(const ModelSpec& spec, Graph graph) {
  cpu::KernelLibrary library;
  const cpu::CpuProgram program(lower(std::move(graph), cpu::passes), spec, library, 1);
  CpuFootprint footprint = {library.packed_bytes(), program.worker_bytes()};
  for (const Operand& input : program.schedule().inputs) {
    footprint.input_bytes += input.bytes();
  }
  return footprint;
}

}  // namespace lockstep
