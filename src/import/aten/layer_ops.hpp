#pragma once

#include <optional>
#include <utility>

#include "import/aten/call.hpp"

// What the lowerings of layers share. They emit the nodes that our own layers and autodiff emit, so
// that the compiler's passes fuse them alike. A backward op takes what PyTorch does not save, such
// as a pool's choices, from the forward op's node. Nodes that nothing reads are removed later.

namespace lockstep::aten {

Lowerings conv_lowerings();
Lowerings pool_lowerings();
Lowerings norm_lowerings();
Lowerings attention_lowerings();
Lowerings loss_lowerings();

// ---- Feature maps {N, C, ...}. The kernels take two spatial axes, stored channels-last.

// With all spatial axes but the last merged into the height.
Proxy as_feature_maps(Call& c, const Proxy& x);
// As a row-major {N, ..., C}.
Proxy channels_to_end(Call& c, const Proxy& x);
// The way back, to `shape`.
Proxy channels_from_end(Call& c, const Proxy& pixels, Shape shape);
// The same pixels in the same order, in another shape with the same channels. It copies nothing
// that is channels-last already.
Proxy regroup_pixels(Call& c, const Proxy& x, const Shape& shape);
// {C} or a scalar, to broadcast along feature maps.
Proxy along_channels(Call& c, const Proxy& values);
// {1, C, 1, 1}
Proxy sum_per_channel(Call& c, const Proxy& maps);

// One number for each spatial axis, from a list that may have one for all.
Ints per_spatial_axis(const Call& c, size_t argument, int axes, int64_t lowest);
inline int64_t reach_of(const WindowDim& window) {
  return window.dilation * (window.size - 1) + 1;
}

// ---- Earlier nodes

// Whether x is all of its base, in row-major order.
bool is_whole_value(const Call& c, const Proxy& x);
// The place in the graph of the node that computes x's base, or -1.
int64_t producer_index(const Call& c, const Proxy& x);

// That node, if its op is an OpType. It is a copy, because the graph grows.
template <class OpType>
std::optional<Node> produced_by(const Call& c, const Proxy& x) {
  const std::vector<Node>& nodes = c.builder.graph.nodes;
  const int64_t at = producer_index(c, x);
  return at >= 0 && is_one_of<OpType>(nodes[at].op) ? std::optional(nodes[at]) : std::nullopt;
}

// The result of an ATen node that an argument is, apart from its shape.
std::optional<Reference> source_of_argument(const Call& c, size_t argument);

// While it lives, the Call gives the arguments and the declared results of an earlier node.
class EarlierCall {
 public:
  EarlierCall(Call& c, const Reference& value)
      : call_(c), own_(std::exchange(c.node, &c.graph->nodes[value.index])) {}
  EarlierCall(const EarlierCall&) = delete;
  EarlierCall& operator=(const EarlierCall&) = delete;
  ~EarlierCall() { call_.node = own_; }

 private:
  Call& call_;
  const AtenNode* own_;
};

// The view that the parts are consecutive ranges of, as the gradients of a packed attention are.
std::optional<Proxy> rejoined(const std::vector<Proxy>& parts, int axis);

// For the gradients of an op without elements.
Results zero_results(const Call& c);

}  // namespace lockstep::aten
