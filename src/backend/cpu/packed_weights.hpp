#pragma once

#include <deque>
#include <functional>
#include <string>

#include "backend/cpu/aligned_memory.hpp"
#include "backend/cpu/kernel.hpp"
#include "backend/cpu/workers.hpp"

namespace lockstep::cpu {

// Copies of the weights, rearranged for the kernels. A parameter is packed once a step, not once a
// grain, and a frozen weight only once. This object must outlive the kernels.
class PackedWeights {
 public:
  using Pack = std::function<void(const float* weights, float* copy, int part)>;

  // How a kernel finds its copy. Weights that the grain computes are packed at each call, into the
  // first scratch_bytes of the frame's scratch.
  struct Source {
    std::function<const float*(const Context&)> find;
    int64_t scratch_bytes = 0;
  };

  explicit PackedWeights(bool copies_matrices = true) : copies_matrices_(copies_matrices) {}

  // A matrix product has the same bits without a copy, and does without where memory is short.
  bool copies_matrices() const { return copies_matrices_; }

  // Kernels that give the same weights and the same `format` share a copy of `floats` floats.
  // `weights` must outlive the source; `pack` must refer to nothing that a program owns. Workers
  // share the `parts` of a copy.
  Source add(const Operand& weights, const std::string& format, int64_t floats, Pack pack,
             int parts = 1);

  // Marks the copies of a region's weights as stale. Frozen weights lie among the buffers.
  void invalidate(Region region);
  // Rebuilds the stale copies.
  void pack(const std::byte* parameters, const std::byte* buffers, Workers& workers);

  int64_t bytes() const;

 private:
  struct Copy {
    Operand weights;
    std::string format;
    Pack pack;
    int parts;
    AlignedArray<float> memory;
    bool stale = true;
  };

  bool copies_matrices_;
  std::deque<Copy> copies_;
};

}  // namespace lockstep::cpu
