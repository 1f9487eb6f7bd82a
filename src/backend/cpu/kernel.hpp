#pragma once

#include <cstddef>
#include <functional>

#include "backend/cpu/placement.hpp"
#include "lockstep/backend/device.hpp"

namespace lockstep::cpu {

class Accumulator;
class PackedWeights;
class Workers;

// The items [first, end) of a shared loop, and the scratch of the thread that took them.
struct Piece {
  int64_t first;
  int64_t end;
  std::byte* scratch;

  int64_t count() const { return end - first; }
};

// What a running kernel can access: its team and its memory, the grain's position and the step's
// sums.
struct Context {
  Workers* workers = nullptr;
  Team team;
  int64_t min_piece_cost = 0;
  std::byte* regions[4] = {};  // by Region
  std::byte* scratch = nullptr;
  std::byte* thread_scratch = nullptr;  // of all members, one after another
  int64_t thread_scratch_bytes = 0;
  const StepConstants* constants = nullptr;
  GrainSpan span;
  Accumulator* accumulator = nullptr;

  template <class T = float>
  T* at(const Operand& operand) const {
    return reinterpret_cast<T*>(regions[static_cast<int>(operand.region)] + operand.offset);
  }

  std::byte* scratch_of(int64_t member) const {
    return thread_scratch + member * thread_scratch_bytes;
  }

  // Divides the items among the team, and returns when all are done. Where the pieces are cut must
  // not change a bit, so items are outputs, or partial sums whose edges follow from the shapes.
  // A cost counts the floats that are passed over; see product_cost().
  void share(int64_t items, int64_t item_cost, const std::function<void(Piece)>& body) const;
  int64_t pieces_for(int64_t cost) const;
};

// About so many multiply-adds take as long as a pass over one float.
constexpr int64_t product_cost(int64_t multiply_adds) {
  return multiply_adds / 8 + 1;
}

// One instruction, ready to run. Teams run the same kernel side by side.
struct Kernel {
  std::function<void(const Context&)> run;
  int64_t scratch_bytes = 0;
  int64_t thread_scratch_bytes = 0;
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
