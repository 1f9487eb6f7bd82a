#include "lockstep/compiler/orders.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "compiler/passes.hpp"

namespace lockstep {
namespace {

bool works_on_feature_maps(const Op& op) {
  return is_one_of<Conv, ConvInputGrad, ConvWeightGrad, MaxPool, MaxPoolGrad, BatchNorm,
                   BatchNormGrad>(op);
}

bool is_weights(const Node& node, size_t input) {
  return input == 1 && is_one_of<Conv, ConvInputGrad>(node.op);
}

// From one number for each of N, C, H, W to the order N, H, W, C.
Shape channels_moved_last(const Shape& shape) {
  return {shape[0], shape[2], shape[3], shape[1]};
}

Shape row_major_strides(const Shape& shape) {
  return {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1};
}

// The same copy between two channels-last maps, if it only takes a range along each axis.
std::optional<Strided> slice_as_stored(const Strided& copy, const Shape& input) {
  if (copy.shape.size() != 4 || input.size() != 4) {
    return std::nullopt;
  }
  const Shape strides = row_major_strides(input);
  Shape first(4);
  Shape step(4);
  for (int axis = 0; axis < 4; ++axis) {
    const int64_t stride = copy.shape[axis] == 1 ? 0 : copy.strides[axis];
    first[axis] = copy.offset / strides[axis] % input[axis];
    step[axis] = stride / strides[axis];
    const int64_t last = first[axis] + step[axis] * (copy.shape[axis] - 1);
    if (stride % strides[axis] != 0 || last < 0 || last >= input[axis]) {
      return std::nullopt;
    }
  }
  Strided stored = {channels_moved_last(copy.shape), row_major_strides(channels_moved_last(input))};
  for (int axis = 0; axis < 4; ++axis) {
    stored.offset += channels_moved_last(first)[axis] * stored.strides[axis];
    stored.strides[axis] *= channels_moved_last(step)[axis];
  }
  return stored;
}

// The op that does the same work on feature maps of shape {N, H, W, C}, if there is one.
std::optional<Op> op_as_stored(const Op& op, const Shape& input) {
  constexpr int stored_axis[] = {0, 3, 1, 2};
  if (const auto* concat = std::get_if<Concat>(&op)) {
    return Concat{stored_axis[concat->axis]};
  }
  if (const auto* sum = std::get_if<Sum>(&op); sum != nullptr && sum->first_axis < sum->end_axis) {
    const auto [first, last] =
        std::minmax_element(stored_axis + sum->first_axis, stored_axis + sum->end_axis);
    if (*last + 1 - *first == sum->end_axis - sum->first_axis) {
      return Sum{*first, *last + 1};
    }
  }
  if (const auto* copy = std::get_if<Strided>(&op)) {
    return slice_as_stored(*copy, input);
  }
  if (const auto* pad = std::get_if<StridedGrad>(&op)) {
    if (const auto copy = slice_as_stored(pad->copy, pad->input)) {
      return StridedGrad{*copy, channels_moved_last(pad->input)};
    }
  }
  return std::nullopt;
}

class OrderChooser {
 public:
  explicit OrderChooser(Graph& graph)
      : graph_(graph),
        orders_(graph.values.size(), Order::row_major),
        feeds_feature_maps_(graph.values.size()) {}

  std::vector<Order> run() {
    look_ahead();
    for (Node& node : std::exchange(graph_.nodes, {})) {
      if (is_one_of<Elementwise>(node.op)) {
        orders_[node.outputs[0]] = map_order(node);
      } else if (run_as_stored(node)) {
        continue;
      } else if (!is_one_of<ActivationStats>(node.op)) {
        fix_orders(node);
      }
      graph_.nodes.push_back(std::move(node));
    }
    for (ValueId& output : graph_.outputs) {
      output = in_order(output, Order::row_major, "output");
    }
    return orders_;
  }

 private:
  bool is_map(ValueId id) const { return graph_.values[id].shape.size() == 4; }

  void look_ahead() {
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
      const bool passes_on = is_one_of<Elementwise, Concat, Strided, StridedGrad>(node->op) &&
                             feeds_feature_maps_[node->outputs[0]];
      for (size_t i = 0; i < node->inputs.size(); ++i) {
        const bool feeds = passes_on || (works_on_feature_maps(node->op) && !is_weights(*node, i));
        if (feeds && is_map(node->inputs[i])) {
          feeds_feature_maps_[node->inputs[i]] = true;
        }
      }
    }
  }

  // A Elementwise reads any order, and keeps that of its full-sized inputs. One that broadcasts
  // them all, such as the gradient of an average pool, takes the order that its readers want.
  Order map_order(const Node& node) const {
    const Shape shape = graph_.shape(node.outputs[0]);
    bool is_free = true;
    for (const ValueId id : node.inputs) {
      if (graph_.shape(id) == shape && orders_[id] == Order::channels_last) {
        return Order::channels_last;
      }
      is_free = is_free && graph_.shape(id) != shape;
    }
    return is_free && feeds_feature_maps_[node.outputs[0]] ? Order::channels_last
                                                           : Order::row_major;
  }

  // Spares a row-major op the Relayouts around it, by showing it the maps as they lie in memory.
  bool run_as_stored(const Node& node) {
    const auto is_channels_last = [&](ValueId id) { return orders_[id] == Order::channels_last; };
    const std::optional<Op> op = std::ranges::any_of(node.inputs, is_channels_last)
                                     ? op_as_stored(node.op, graph_.shape(node.inputs[0]))
                                     : std::nullopt;
    if (!op) {
      return false;
    }
    Node stored = node;
    stored.op = *op;
    for (ValueId& id : stored.inputs) {
      const ValueId map = in_order(id, Order::channels_last, node.layer);
      id = add_like(map, channels_moved_last(graph_.shape(map)), Order::row_major);
      add_alias(map, id, node.layer);
    }
    const ValueId result = node.outputs[0];
    stored.outputs = {
        add_like(result, channels_moved_last(graph_.shape(result)), Order::row_major)};
    graph_.nodes.push_back(stored);
    add_alias(stored.outputs[0], result, node.layer);
    orders_[result] = Order::channels_last;
    return true;
  }

  void fix_orders(Node& node) {
    const auto needed = [&](ValueId id, bool weights) {
      return works_on_feature_maps(node.op) && is_map(id) && !weights ? Order::channels_last
                                                                      : Order::row_major;
    };
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      node.inputs[i] =
          in_order(node.inputs[i], needed(node.inputs[i], is_weights(node, i)), node.layer);
    }
    for (const ValueId id : node.outputs) {
      orders_[id] = needed(id, is_one_of<ConvWeightGrad>(node.op));
    }
  }

  ValueId in_order(ValueId id, Order order, const std::string& layer) {
    if (orders_[id] == order) {
      return id;
    }
    if (!twins_.contains(id)) {
      const ValueId twin = add_like(id, graph_.shape(id), order);
      if (orders_coincide(graph_.shape(id))) {
        add_alias(id, twin, layer);
      } else {
        graph_.nodes.push_back({Relayout{}, {id}, {twin}, layer});
      }
      twins_[id] = twin;
    }
    return twins_[id];
  }

  ValueId add_like(ValueId model, const Shape& shape, Order order) {
    orders_.push_back(order);
    const Value& value = graph_.values[model];
    return graph_.add_value({.shape = shape, .type = value.type, .format = value.format});
  }

  // The same bytes under another name.
  void add_alias(ValueId from, ValueId to, const std::string& layer) {
    graph_.nodes.push_back({Reshape{graph_.shape(to)}, {from}, {to}, layer});
  }

  Graph& graph_;
  std::vector<Order> orders_;
  std::vector<bool> feeds_feature_maps_;
  std::map<ValueId, ValueId> twins_;  // the same value in the other order
};

}  // namespace

std::vector<Order> choose_orders(Graph& graph) {
  return OrderChooser(graph).run();
}

}  // namespace lockstep
