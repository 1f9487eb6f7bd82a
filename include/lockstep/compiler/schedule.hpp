#pragma once

#include <array>
#include <string>
#include <vector>

#include "lockstep/graph/graph.hpp"

// The part of compilation that the back ends share: fusion, memory order and the arena.

namespace lockstep {

enum class Order {
  row_major,
  channels_last,  // {N, C, H, W} lying as N, H, W, C
};

// Dense, at a multiple of alignment_bytes from the start of its region.
struct Operand {
  Shape shape;
  DType type = DType::f32;
  Order order = Order::row_major;
  Region region = Region::arena;
  int64_t offset = 0;         // in bytes
  DType format = DType::f32;  // whoever writes it rounds to this
  bool narrow = false;        // it takes 16 bits an element; see Abilities

  int64_t size() const { return element_count(shape); }
  int64_t bytes() const { return size() * (narrow ? 2 : byte_size(type)); }
};

// Feature maps of convolutions, pools and batch norms lie channels-last. Elementwise,
// ActivationStats and Relayout take any order. All else is row-major, the weights of a convolution
// and their gradient included. An instruction's outputs overlap neither its inputs nor each other.
struct Instruction {
  Op op;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  std::string layer;
};

struct Schedule {
  std::vector<Instruction> instructions;
  std::vector<Operand> inputs;   // row-major; their memory is used again, so copy them in each time
  std::vector<Operand> outputs;  // row-major; intact after the last instruction
  int64_t arena_bytes = 0;
};

// What a back end has kernels for.
struct Abilities {
  bool narrow_storage = false;  // else a half-precision value lies in a float, rounded

  // The fused forms of BatchNorm, beyond `relu`. A mask lets dy through where 0 < y < ceiling.
  bool norm_ceiling = false;
  // `adds_residual`, always with `relu`: (x, gain, bias, residual) gives y = relu(norm + residual).
  // The gradient also takes y, and perhaps a second dy to add to the first. Its fourth output is
  // the masked dy, which is the residual's gradient.
  bool norm_residual = false;
  // `pools`, never with a residual: y is pooled, and a fourth output of y's shape holds the x that
  // won each window. The gradient also takes that, and gives dy to the first x that equals it.
  bool norm_pool = false;

  bool matmul_bias = false;
  bool gradient_rows = false;
  // AddGradient may take (a {K, M}, b {K, N}); its gradient is then a transposed times b.
  bool gradient_product = false;
};

Schedule lower(Graph graph, const Abilities& abilities = {});

// A Elementwise as nested loops over its output in memory order, with the axes merged where
// possible.
struct MapLoops {
  static constexpr int max_axes = 6;
  int axes = 0;  // at least 1; the last is the innermost
  int64_t extent[max_axes] = {};
  int64_t stride[2][max_axes] = {};  // of each input, in elements; 0 where it is broadcast
};

MapLoops map_loops(const Instruction& map);

// A strided copy in the same form. Only the first of the two sets of strides is used.
MapLoops strided_loops(const Strided& copy, const std::string& layer);

// A Sum's input as {outer, summed, inner}.
std::array<int64_t, 3> sum_extents(const Sum& sum, const Shape& shape);

}  // namespace lockstep
