// Feature maps become channels-last at the first op that needs them so, and stay so through the ops
// that can work in either format. A View only changes strides; it is copied when a reader needs it
// dense. The format decides the order of a Sum's terms, so it follows from the graph alone.

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "lockstep/compiler/passes.hpp"
#include "lockstep/compiler/schedule.hpp"

namespace lockstep {
namespace {

using enum MemoryFormat;

// From one number for each of N, C, H, W to the order N, H, W, C.
Shape to_nhwc(const Shape& nchw) {
  return {nchw[0], nchw[2], nchw[3], nchw[1]};
}

struct ComposedView {
  Strides strides;
  int64_t first = 0;
  bool keeps_axes = true;  // it only takes a range along each axis
};

// The view in terms of x's own strides, if each of its axes steps along a single axis of x.
std::optional<ComposedView> compose(const View& view, const TensorType& x) {
  const Strides dense = dense_strides(x.shape);
  ComposedView composed = {Strides(view.shape.size()), x.first, view.shape.size() == dense.size()};
  Shape lowest(dense.size());  // the range of indices that the view reaches on each axis of x
  for (size_t axis = 0; axis < dense.size(); ++axis) {
    lowest[axis] = view.offset / dense[axis] % x.shape[axis];
    composed.first += lowest[axis] * x.strides[axis];
  }
  Shape highest = lowest;
  for (size_t own = 0; own < view.shape.size(); ++own) {
    const int64_t stride = view.strides[own];
    if (view.shape[own] == 1) {
      continue;
    }
    const auto found =
        std::ranges::find_if(dense, [&](int64_t step) { return step <= std::abs(stride); });
    if (found == dense.end() || stride % *found != 0) {
      return std::nullopt;
    }
    const size_t axis = found - dense.begin();
    const int64_t step = stride / dense[axis];
    (step < 0 ? lowest : highest)[axis] += step * (view.shape[own] - 1);
    if (lowest[axis] < 0 || highest[axis] >= x.shape[axis]) {
      return std::nullopt;
    }
    composed.strides[own] = step * x.strides[axis];
    composed.keeps_axes = composed.keeps_axes && axis == own;
  }
  return composed;
}

// The row-major op that does the same work on the {N, H, W, C} of channels-last maps, if any.
std::optional<Op> op_on_nhwc(const Op& op) {
  constexpr int nhwc_axis[] = {0, 3, 1, 2};
  if (const auto* concat = std::get_if<Concat>(&op)) {
    return Concat{nhwc_axis[concat->axis]};
  }
  if (const auto* sum = std::get_if<Sum>(&op)) {
    const auto [first, last] =
        std::minmax_element(nhwc_axis + sum->first_axis, nhwc_axis + sum->end_axis);
    if (*last + 1 - *first == sum->end_axis - sum->first_axis) {
      return Sum{*first, *last + 1};
    }
  }
  if (const auto* pad = std::get_if<ViewGrad>(&op); pad != nullptr && pad->input.size() == 4) {
    const auto inner =
        compose(pad->view, {pad->input, DType::f32, dense_strides(pad->input, channels_last)});
    if (inner && inner->keeps_axes) {
      return ViewGrad{{to_nhwc(pad->view.shape), to_nhwc(inner->strides), inner->first},
                      to_nhwc(pad->input)};
    }
  }
  return std::nullopt;
}

class StrideAssigner {
 public:
  explicit StrideAssigner(Graph& graph)
      : graph_(graph), feeds_channels_last_(graph.values.size()) {}

  void run() {
    look_ahead();
    for (Node& node : std::exchange(graph_.nodes, {})) {
      if (is_one_of<Reshape>(node.op)) {
        const ValueId x = dense(node.inputs[0], row_major, node.layer);
        graph_.values[node.outputs[0]].base = graph_.storage(x);
      } else if (const auto* view = std::get_if<View>(&node.op)) {
        assign_view(*view, node);
      } else {
        if (!assign_as_nhwc(node)) {
          assign_as_needed(node);
        }
        graph_.nodes.push_back(std::move(node));
      }
    }
    for (ValueId& output : graph_.outputs) {
      output = dense(output, row_major, "output");
    }
  }

 private:
  bool has_four_axes(ValueId id) const { return graph_.values[id].shape.size() == 4; }
  MemoryFormat format_of(ValueId id) const {
    return channels_last_.contains(id) ? channels_last : row_major;
  }

  bool needs_channels_last(const Node& node, Needs needs, size_t input) const {
    const bool is_filter = needs == Needs::channels_last_but_filter && input == 1;
    return needs != Needs::row_major && needs != Needs::dense && needs != Needs::any_strides &&
           !is_filter && has_four_axes(node.inputs[input]);
  }

  void look_ahead() {
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
      const Needs needs = graph_.facts(*node).needs;
      const bool passes_on = is_one_of<Elementwise, Concat, View, ViewGrad>(node->op) &&
                             feeds_channels_last_[node->outputs[0]];
      for (size_t i = 0; i < node->inputs.size(); ++i) {
        if ((passes_on && has_four_axes(node->inputs[i])) || needs_channels_last(*node, needs, i)) {
          feeds_channels_last_[node->inputs[i]] = true;
        }
      }
    }
  }

  void assign_view(const View& view, const Node& node) {
    ValueId x = node.inputs[0];
    const ValueId y = node.outputs[0];
    std::optional<ComposedView> composed = compose(view, graph_.values[x]);
    const MemoryFormat format = composed && composed->keeps_axes ? format_of(x) : row_major;
    if (!composed) {
      x = dense(x, row_major, node.layer);
      composed = {view.strides, view.offset};
    }
    Value viewed = {{view.shape, graph_.values[x].dtype, composed->strides, composed->first}};
    viewed.base = graph_.storage(x);
    set_format(y, format);
    if (viewed.dtype != graph_.values[y].dtype) {  // autocast has widened the result
      graph_.nodes.push_back({Elementwise{Copy{}}, {graph_.add_value(viewed)}, {y}, node.layer});
    } else {
      graph_.values[y] = viewed;
      views_.insert(y);
    }
  }

  // Runs a row-major op on channels-last maps without copies, by relabelling them {N, H, W, C}.
  bool assign_as_nhwc(Node& node) {
    const auto is_channels_last = [&](ValueId id) { return format_of(id) == channels_last; };
    const std::optional<Op> op =
        std::ranges::any_of(node.inputs, is_channels_last) ? op_on_nhwc(node.op) : std::nullopt;
    if (!op) {
      return false;
    }
    const auto add_nhwc = [&](ValueId id) {
      return graph_.add_value({{to_nhwc(graph_.shape(id)), graph_.values[id].dtype}});
    };
    node.op = *op;
    for (ValueId& id : node.inputs) {
      const ValueId maps = dense(id, channels_last, node.layer);
      id = add_nhwc(maps);
      graph_.values[id].base = graph_.storage(maps);
    }
    const ValueId y = node.outputs[0];
    node.outputs[0] = add_nhwc(y);
    graph_.values[y].base = node.outputs[0];
    set_format(y, channels_last);
    return true;
  }

  void assign_as_needed(Node& node) {
    const Needs needs = graph_.facts(node).needs;
    if (needs == Needs::any_strides) {
      // The axes of a view may not merge, and a loop has room for only so many.
      if (graph_.shape(node.outputs[0]).size() > StridedLoops::max_axes) {
        for (ValueId& id : node.inputs) {
          id = dense(id, format_of(id), node.layer);
        }
      }
      return set_format(node.outputs[0], preferred_format(node));
    }
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const MemoryFormat fixed = needs_channels_last(node, needs, i) ? channels_last : row_major;
      node.inputs[i] = dense(node.inputs[i],
                             needs == Needs::dense ? format_of(node.inputs[i]) : fixed, node.layer);
    }
    for (const ValueId id : node.outputs) {
      if (has_four_axes(id) &&
          (needs == Needs::channels_last || needs == Needs::channels_last_but_filter)) {
        set_format(id, channels_last);
      }
    }
  }

  // A result keeps the format of its full-sized inputs. If all inputs are broadcast, as in the
  // gradient of an average pool, it takes the format that its readers need.
  MemoryFormat preferred_format(const Node& node) const {
    const ValueId y = node.outputs[0];
    bool is_free = true;
    for (const ValueId id : node.inputs) {
      if (graph_.shape(id) == graph_.shape(y)) {
        if (format_of(id) == channels_last) {
          return channels_last;
        }
        is_free = false;
      }
    }
    return is_free && feeds_channels_last_[y] ? channels_last : row_major;
  }

  void set_format(ValueId id, MemoryFormat format) {
    graph_.values[id].strides = dense_strides(graph_.shape(id), format);
    if (format == channels_last) {
      channels_last_.insert(id);
    }
  }

  // The value itself if it is dense in that format, and else a copy.
  ValueId dense(ValueId id, MemoryFormat format, const std::string& layer) {
    const Value x = graph_.values[id];
    // Back ends keep copies of whole weights only.
    const bool is_part_of_weights =
        views_.contains(id) && graph_.values[x.base].region != Region::arena;
    if (x.is_dense(format) && !is_part_of_weights) {
      return id;
    }
    const auto [copy, is_new] = copies_.try_emplace({id, format});
    if (is_new) {
      copy->second = graph_.add_value({{x.shape, x.dtype, dense_strides(x.shape, format)}});
      graph_.nodes.push_back({Elementwise{Copy{}}, {id}, {copy->second}, layer});
    }
    return copy->second;
  }

  Graph& graph_;
  std::vector<bool> feeds_channels_last_;
  std::set<ValueId> channels_last_;  // also views whose copy would be channels-last
  std::set<ValueId> views_;
  std::map<std::pair<ValueId, MemoryFormat>, ValueId> copies_;
};

}  // namespace

void assign_strides(Graph& graph) {
  StrideAssigner(graph).run();
}

}  // namespace lockstep
