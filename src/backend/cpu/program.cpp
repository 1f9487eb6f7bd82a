#include "backend/cpu/program.hpp"

#include <algorithm>

#include "backend/cpu/abilities.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/compiler/gradient_place.hpp"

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
    if (const AddGradient* place = gradient_place(schedule_.instructions[at].op)) {
      const TensorSpec& parameter = spec.parameters.at(place->parameter);
      open_end = std::max(open_end, parameter.offset + parameter.size());
    }
  }
}

int64_t cpu::CpuProgram::default_grains_in_flight() const {
  return cpu_grains_per_worker * workers_;
}

CpuFootprint cpu_footprint(const ModelSpec& spec, Graph graph) {
  cpu::KernelLibrary library;
  const cpu::CpuProgram program(lower(std::move(graph), cpu::abilities), spec, library, 1);
  CpuFootprint footprint = {library.packed_bytes(), program.worker_bytes()};
  for (const Operand& input : program.schedule().inputs) {
    footprint.input_bytes += input.bytes();
  }
  return footprint;
}

}  // namespace lockstep
