#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "lockstep/graph/tensor_type.hpp"

// An op is a struct in graph/ops/ that holds its attributes and has three members:
//   name   for messages and profiles;
//   facts  checks the inputs, and returns all that the compiler needs to know;
//   vjp    (vector-Jacobian product) appends nodes for input i's gradient; returns it or no_value.
// Only an op's first output is differentiated; the others are statistics and indices.

namespace lockstep {

using ValueId = int;
inline constexpr ValueId no_value = -1;

// What bf16 and fp16 training do to an op.
struct Autocast {
  enum Rule {
    fp32,                 // the results stay fp32
    half,                 // `inputs` are cast to half precision, and `outputs` are rounded to it
    follow,               // `outputs` have the precision of the one input in `inputs`
    promote,              // half if an input is, unless another of the result's size is fp32
    widest,               // half if all inputs are
    fp32_before_product,  // fp32, unless only matrix products read it, which would round it anyway
    mask,                 // fp32, but it does not promote what it is multiplied with
    observe,              // fp32, and reading a value has no effect on that value's precision
    alias,                // the result is the input's memory
  };

  Rule rule;
  std::vector<int> inputs = {};
  std::vector<int> outputs = {0};
};

// How an op's kernels need their operands in memory. Only those with four axes are channels-last.
enum class Needs {
  row_major,
  channels_last,
  channels_last_but_filter,  // input 1 is row-major
  channels_last_inputs,      // the output is row-major
  dense,                     // either format
  any_strides,
};

// Whether the first output still has the grain's samples along its first axis. The NaN report can
// name a data row only while they are separate.
enum class Samples { separate, mixed };

// No fact has a default, so an op that leaves one out does not compile.
struct OpFacts {
  OpFacts(std::vector<TensorType> output_types, Autocast precision, Needs memory,
          Samples first_axis, double product_flops)
      : outputs(std::move(output_types)),
        autocast(std::move(precision)),
        needs(memory),
        samples(first_axis),
        flops(product_flops) {}

  std::vector<TensorType> outputs;
  Autocast autocast;
  Needs needs;
  Samples samples;
  double flops;  // of matrix products, convolutions and attention; other work counts as 0
};

// The inputs of one node, as facts() sees them. One that is not a float is refused, unless the op
// has called any_dtype() or require_indices() for it.
struct Inputs {
  std::vector<TensorType> types;
  std::string op;
  std::string_view layer;
  std::vector<bool> may_be_integer = std::vector<bool>(types.size());

  int count() const { return static_cast<int>(types.size()); }
  const Shape& operator[](int i) const;
  double size(int i) const { return static_cast<double>(element_count((*this)[i])); }

  // Refuses with "OP in layer LAYER needs NEED, but got SHAPES".
  void require(bool holds, const char* need) const;
  void require_indices(int i);  // i32
  DType any_dtype(int i);
};

class BackwardBuilder;

// The vjp of an op that is never differentiated, such as a gradient op. It throws.
ValueId no_gradient(BackwardBuilder& b, int i);

}  // namespace lockstep
