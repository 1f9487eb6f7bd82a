#pragma once

#include <string>
#include <vector>

#include "lockstep/graph/graph.hpp"

namespace lockstep {

// A value with its place in memory. Its storage starts at a multiple of alignment_bytes, and `base`
// is always set: operands with the same base share their storage.
using Operand = Value;

// A node with its operands placed, with the strides that the op Needs. Its outputs are dense and
// overlap neither its inputs nor each other.
struct Instruction {
  Op op;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  std::string layer;
  std::vector<Epilogue> epilogues = {};
};

// Memory of the arena that is alive from one instruction to another, both included.
struct ArenaBlock {
  int64_t bytes = 0;
  int first_node = 0;
  int last_node = 0;
  int64_t offset = 0;
};

// What a back end makes kernels from, one for each instruction.
struct Schedule {
  std::vector<Instruction> instructions;
  std::vector<Operand> inputs;   // row-major; their memory is reused, so copy them in each time
  std::vector<Operand> outputs;  // row-major; intact after the last instruction
  std::vector<Operand> values;   // by ValueId; a pass keeps the id of each value that it keeps
  int64_t arena_bytes = 0;
  std::vector<ArenaBlock> blocks = {};  // by offset

  // Puts the block into the lowest gap that is free for its whole life, and returns that offset.
  int64_t place(ArenaBlock block);
};

using Pass = void (*)(Graph&);

// The compiler: runs a back end's passes in their order, and then plans the arena, in which values
// that are never alive together share memory. The passes must include assign_strides.
Schedule lower(Graph graph, const std::vector<Pass>& passes);

// By ValueId, and not yet placed. A value that needs no memory of its own has 0 bytes.
std::vector<ArenaBlock> find_lifetimes(const Graph& graph);

// The indices in ModelSpec::parameters of the gradients that the instruction adds to.
std::vector<int> accumulated_parameters(const Instruction& instruction);

// The elements of an operand, given the start of its storage in host memory. They come in memory
// order if it is dense, and else in row-major order. It must not be f16 or bf16.
std::vector<float> to_floats(const TensorType& operand, const std::byte* storage);

// Nested loops over two strided arrays, with the axes merged where possible.
struct StridedLoops {
  static constexpr int max_axes = 6;
  int axes = 0;  // at least 1; the last is the innermost
  int64_t extent[max_axes] = {};
  int64_t stride[2][max_axes] = {};  // of each array, in elements; 0 where it is broadcast
  int64_t first[2] = {};
};

// Over the inputs of an Elementwise, in its output's memory order.
StridedLoops elementwise_loops(const Instruction& instruction);

// Over a view in row-major order. Array 0 is the viewed one, and array 1 is dense.
StridedLoops view_loops(const View& view, const std::string& layer);

}  // namespace lockstep
