// Matrix products, and the helpers of the other layers.

#include "import/aten/layer_ops.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

// PyTorch transposes a Linear's weight and its gradient. Those are views, which MatMul absorbs.
Proxy matrix_product(Call& c, size_t first) {
  const Proxy a = c.operand(first);
  const Proxy b = c.operand(first + 1);
  if (a.rank() < 2 || a.rank() != b.rank()) {
    refuse("it cannot multiply {} by {}", shape_text(a.shape), shape_text(b.shape));
  }
  return c.matmul(a, b);
}

// (self, mat1, mat2, beta, alpha)
Results add_product(Call& c) {
  const Proxy product = c.scale(matrix_product(c, 1), c.number(4));
  return c.number(3) == 0 ? product : c.add(product, c.scale(c.operand(0), c.number(3)));
}

}  // namespace

Proxy as_feature_maps(Call& c, const Proxy& x) {
  const int64_t channels = x.extent(1);
  return c.reshape(c.before_copy(x), {x.shape[0], channels, -1, x.rank() > 2 ? x.shape.back() : 1});
}

// The transposition gets a node of its own, because assign_strides follows a View without a copy
// only if it merges no axes.
Proxy channels_to_end(Call& c, const Proxy& x) {
  Proxy pixels = movedim(c.before_copy(x), 1, -1);
  if (is_whole_value(c, pixels)) {
    return pixels;
  }
  return c.reshape(c.proxy(c.value(movedim(as_feature_maps(c, x), 1, -1))), pixels.shape);
}

// The result views a matrix {pixels, C}. Element-wise ops compute in the shape of what they view,
// so a ReLU and its gradient then have their batch norm's shape, and can be fused with it.
Proxy channels_from_end(Call& c, const Proxy& pixels, Shape shape) {
  const Proxy matrix = c.proxy(c.value(c.reshape(pixels, {-1, shape[1]})));
  std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  return movedim(c.reshape(matrix, shape), -1, 1);
}

Proxy regroup_pixels(Call& c, const Proxy& x, const Shape& shape) {
  return x.shape == shape ? x : channels_from_end(c, channels_to_end(c, x), shape);
}

Proxy along_channels(Call& c, const Proxy& values) {
  return c.reshape(values, {-1, 1, 1});
}

Proxy sum_per_channel(Call& c, const Proxy& maps) {
  const Proxy per_sample = maps.extent(2) * maps.extent(3) > 1 ? c.sum(maps, {2, 3}) : maps;
  return c.sum(per_sample, {0});
}

Ints per_spatial_axis(const Call& c, size_t argument, int axes, int64_t lowest) {
  constexpr int64_t highest = int64_t{1} << 20;
  Ints list = c.ints(argument);
  if (list.size() == 1) {
    list = Ints(axes, list[0]);
  }
  const auto is_in_range = [&](int64_t x) { return x >= lowest && x <= highest; };
  if (std::ssize(list) != axes || !std::ranges::all_of(list, is_in_range)) {
    refuse("its argument {} should be {} numbers from {} to {}", argument, axes, lowest, highest);
  }
  return list;
}

bool is_whole_value(const Call& c, const Proxy& x) {
  return x.base != no_value && is_row_major(x) &&
         x.size() == element_count(c.builder.shape(x.base));
}

int64_t producer_index(const Call& c, const Proxy& x) {
  const std::vector<Node>& nodes = c.builder.graph.nodes;
  int64_t at = std::ssize(nodes) - 1;
  while (at >= 0 && std::ranges::count(nodes[at].outputs, x.base) == 0) {
    --at;
  }
  return at;
}

std::optional<Reference> source_of_argument(const Call& c, size_t argument) {
  for (const AtenNode* reader = c.node; argument < reader->arguments.size(); argument = 0) {
    const auto* value = std::get_if<Reference>(&reader->arguments[argument].value);
    if (value == nullptr || value->kind != Reference::Kind::node) {
      break;
    }
    reader = &c.graph->nodes[value->index];
    if (reader->op != "view.default") {
      return *value;
    }
  }
  return std::nullopt;
}

Results zero_results(const Call& c) {
  Results zeros(c.node->results.size());
  for (size_t k = 0; k < zeros.size(); ++k) {
    if (c.wants(k)) {
      zeros[k] = broadcast(scalar(0), c.shape(k));
    }
  }
  return zeros;
}

Lowerings layer_lowerings() {
  const Lowering product = [](Call& c) { return matrix_product(c, 0); };
  Lowerings all = {
      {"mm.default", product}, {"bmm.default", product}, {"addmm.default", add_product}};
  for (const auto list :
       {conv_lowerings, pool_lowerings, norm_lowerings, attention_lowerings, loss_lowerings}) {
    all.merge(list());
  }
  return all;
}

}  // namespace lockstep::aten
