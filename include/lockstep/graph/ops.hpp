#pragma once

#include "lockstep/graph/ops/attention.hpp"
#include "lockstep/graph/ops/conv.hpp"
#include "lockstep/graph/ops/elementwise.hpp"
#include "lockstep/graph/ops/index.hpp"
#include "lockstep/graph/ops/matmul.hpp"
#include "lockstep/graph/ops/norm.hpp"
#include "lockstep/graph/ops/order.hpp"
#include "lockstep/graph/ops/reduce.hpp"
#include "lockstep/graph/ops/softmax.hpp"
#include "lockstep/graph/ops/source.hpp"
#include "lockstep/graph/ops/view.hpp"

// Every op; op_facts.hpp says what one consists of. Its comment gives (inputs) -> outputs, which
// are floats unless marked. Shapes are PyTorch's, so feature maps are {N, C, H, W} whatever their
// strides.

namespace lockstep {

using Op =
    boost::mp11::mp_append<MatMulOps, AttentionOps, ConvOps, NormOps, SoftmaxOps, ElementwiseOps,
                           ViewOps, IndexOps, OrderOps, ReduceOps, SourceOps>;

template <class... Ops>
bool is_one_of(const Op& op) {
  return (std::holds_alternative<Ops>(op) || ...);
}

// Null unless the op is an Elementwise of this function, or of its gradient.
template <class Function>
const Function* function_of(const Op& op) {
  const auto* elementwise = std::get_if<Elementwise>(&op);
  return elementwise == nullptr ? nullptr : std::get_if<Function>(&elementwise->function);
}

// These become strides in the compiler, so back ends have no kernel for them.
template <class OpType>
concept IsAlias = std::is_same_v<OpType, Reshape> || std::is_same_v<OpType, View>;

// For an Elementwise, the name of its function.
std::string op_name(const Op& op);

// Refuses inputs that the op cannot take.
OpFacts facts_of(const Op& op, std::vector<TensorType> inputs, std::string_view layer);

}  // namespace lockstep
