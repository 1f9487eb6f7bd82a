// The padding of every value holds zeros, so it adds nothing to a product that sums over it.

#include "backend/cuda/padding.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "lockstep/compiler/rewrite.hpp"

namespace lockstep::cuda {
namespace {

// A product with a short side takes little time anyway. Long rows also start on a cache line.
int64_t padded_extent(int64_t extent) {
  constexpr int64_t min_padded = 64;
  constexpr int64_t min_long = 1024;
  constexpr int64_t halves_in_16_bytes = 8;
  constexpr int64_t halves_in_cache_line = 64;
  if (extent < min_padded || extent % halves_in_16_bytes == 0) {
    return extent;
  }
  return round_up(extent, extent < min_long ? halves_in_16_bytes : halves_in_cache_line);
}

Shape with_row_length(Shape shape, int64_t length) {
  shape.back() = length;
  return shape;
}

bool keeps_zeros(const Elementwise& op) {
  return visit_function(op, [](auto function) { return evaluate(function, 0.0F, 0.0F) == 0; });
}

class Padder {
 public:
  explicit Padder(Graph& graph) : graph_(graph) {}

  void run() {
    for (Node& node : std::exchange(graph_.nodes, {})) {
      note_weights(node);
      const Shape result = std::visit([&](auto& op) { return pad(op, node); }, node.op);
      if (result.empty()) {
        graph_.nodes.push_back(std::move(node));
      } else {
        append_padded(std::move(node), result);
      }
    }
    remove_unused_views(graph_);
  }

 private:
  // Each pad() may give the node padded inputs. It returns the result's padded shape, if any.
  template <class OtherOp>
  Shape pad(const OtherOp& /*op*/, const Node& /*node*/) const {
    return {};
  }

  // Only a size that is some operand's row length matters, which the number of samples never is.
  Shape pad(const MatMul& op, Node& node) {
    const Shape a = graph_.shape(node.inputs[0]);
    const Shape y = graph_.shape(node.outputs[0]);
    if (y.size() != 2 || !is_half(graph_.values[node.inputs[0]].dtype)) {
      return {};
    }
    const int64_t inner = a[op.transpose_a ? 0 : 1];
    const int64_t m = op.transpose_a ? padded_extent(y[0]) : y[0];
    const int64_t k = !op.transpose_a || op.transpose_b ? padded_extent(inner) : inner;
    const int64_t n = padded_extent(y[1]);
    node.inputs[0] = padded(node.inputs[0], op.transpose_a ? Shape{k, m} : Shape{m, k}, node.layer);
    node.inputs[1] = padded(node.inputs[1], op.transpose_b ? Shape{n, k} : Shape{k, n}, node.layer);
    return y == Shape{m, n} ? Shape{} : Shape{m, n};
  }

  // An output of the graph has to be dense, and an Elementwise can read a View at no cost.
  Shape pad(Elementwise& op, Node& node) {
    const Value y = graph_.values[node.outputs[0]];
    const auto is_full = [&](ValueId id) {
      return graph_.shape(id) == y.shape && row_padding(id) > 0;
    };
    const auto is_bias = [&](ValueId id) {
      const Shape row = {y.shape.back()};
      return weights_shape(id) == row && graph_.shape(id).back() == row[0];
    };
    const auto full = std::ranges::find_if(node.inputs, is_full);
    if (full == node.inputs.end() || !is_float(y.dtype) || !keeps_zeros(op) ||
        std::ranges::count(graph_.outputs, node.outputs[0]) > 0 ||
        !std::ranges::all_of(node.inputs, [&](ValueId id) { return is_full(id) || is_bias(id); })) {
      return {};
    }
    Shape result = graph_.shape(padded_.at(*full));
    for (ValueId& id : node.inputs) {
      id = is_full(id) ? padded_.at(id) : copy_of_weights(id, {result.back()});
    }
    op.shape = {};
    return result;
  }

  Shape pad(Reshape& op, Node& node) {
    ValueId& x = node.inputs[0];
    if (row_padding(x) == 0 || op.shape.empty() || op.shape.back() != graph_.shape(x).back()) {
      return {};
    }
    op.shape.back() += use_padded_rows(x);
    return op.shape;
  }

  Shape pad(const Sum& op, Node& node) {
    const Shape y = graph_.shape(node.outputs[0]);
    const int64_t padding = op.end_axis < std::ssize(y) ? use_padded_rows(node.inputs[0]) : 0;
    return padding > 0 ? with_row_length(y, y.back() + padding) : Shape{};
  }

  Shape pad(CrossEntropy& op, Node& node) {
    op.padding += use_padded_rows(node.inputs[0]);
    return {};
  }

  Shape pad(CrossEntropyGrad& op, Node& node) {
    const int64_t padding = use_padded_rows(node.inputs[1]);
    op.padding += padding;
    return padding > 0 ? graph_.shape(node.inputs[1]) : Shape{};
  }

  // The node writes a padded value, and its former result becomes a View of that.
  void append_padded(Node node, const Shape& shape) {
    const ValueId y = node.outputs[0];
    node.outputs[0] = padded_[y] = graph_.add_value({{shape, graph_.values[y].dtype}});
    graph_.nodes.push_back(node);
    graph_.nodes.push_back({corner(y, shape), {padded_[y]}, {y}, node.layer});
  }

  View corner(ValueId id, const Shape& whole) const {
    return {graph_.shape(id), dense_strides(whole)};
  }

  // 0 unless the value has a padded form that differs only in its last axis.
  int64_t row_padding(ValueId id) const {
    if (!padded_.contains(id)) {
      return 0;
    }
    const Shape own = graph_.shape(id);
    const Shape whole = graph_.shape(padded_.at(id));
    return whole == with_row_length(own, whole.back()) ? whole.back() - own.back() : 0;
  }

  // Replaces `id` by that form, if there is one, and returns row_padding().
  int64_t use_padded_rows(ValueId& id) const {
    const int64_t padding = row_padding(id);
    id = padding > 0 ? padded_.at(id) : id;
    return padding;
  }

  // The value in that shape. It is copied in every grain only if there is no other way.
  ValueId padded(ValueId id, const Shape& shape, const std::string& layer) {
    if (graph_.shape(id) == shape) {
      return id;
    }
    if (weights_shape(id) == graph_.shape(id)) {
      return copy_of_weights(id, shape);
    }
    if (padded_.contains(id) && graph_.shape(padded_.at(id)) == shape) {
      return padded_.at(id);
    }
    const ValueId copy = graph_.add_value({{shape, graph_.values[id].dtype}});
    graph_.nodes.push_back({ViewGrad{corner(id, shape), shape}, {id}, {copy}, layer});
    padded_.try_emplace(id, copy);
    return copy;
  }

  void note_weights(const Node& node) {
    const bool rounds = function_of<Cast>(node.op) != nullptr &&
                        graph_.values[node.inputs[0]].dtype == DType::f32 &&
                        is_half(graph_.values[node.outputs[0]].dtype);
    if (rounds || is_one_of<Reshape>(node.op)) {
      sources_[node.outputs[0]] = source(node.inputs[0]);
    }
  }

  ValueId source(ValueId id) const { return sources_.contains(id) ? sources_.at(id) : id; }

  // The stored shape of the parameter or buffer that the value holds; else empty.
  Shape weights_shape(ValueId id) const {
    const Value& stored = graph_.values[source(id)];
    return stored.region == Region::arena ? Shape{} : stored.shape;
  }

  ValueId copy_of_weights(ValueId id, const Shape& shape) {
    const Value& stored = graph_.values[source(id)];
    Value copy = {{shape, graph_.values[id].dtype}, stored.region, stored.offset};
    copy.is_weight_copy = true;
    return graph_.add_value(copy);
  }

  Graph& graph_;
  std::map<ValueId, ValueId> padded_;   // each value's padded form
  std::map<ValueId, ValueId> sources_;  // each value before it was reshaped or rounded to 16 bits
};

// Whether the view is the first rows of its storage, each cut short.
bool has_padded_rows(const Value& view, const Value& storage) {
  if (view.shape.size() < 2 || storage.shape.empty()) {
    return false;
  }
  TensorType whole = view;
  whole.shape.back() = storage.shape.back();
  return view.shape.back() < whole.shape.back() && whole.is_dense(MemoryFormat::row_major);
}

}  // namespace

void pad_products(Graph& graph) {
  Padder(graph).run();
}

void read_padded_rows_in_place(Graph& graph) {
  Rewrite rewrite(graph);
  for (const Node& node : graph.nodes) {
    if (function_of<Copy>(node.op) == nullptr) {
      continue;
    }
    const Value& view = graph.values[node.inputs[0]];
    const Value& copy = graph.values[node.outputs[0]];
    if (view.shape != copy.shape || view.dtype != copy.dtype || view.shape.size() == 4 ||
        !has_padded_rows(view, graph.values[graph.storage(node.inputs[0])])) {
      continue;
    }
    const auto is_copy = [&](ValueId id) { return graph.storage(id) == node.outputs[0]; };
    bool is_needed = std::ranges::any_of(graph.outputs, is_copy);
    for (Node* user : rewrite.users(node.outputs[0])) {
      // The statistics of feature maps, which have four axes, depend on their shape.
      const Value& read = graph.values[user->inputs[0]];
      if (is_one_of<ActivationStats, AddGradient>(user->op) && user->inputs.size() == 1 &&
          read.size() == copy.size() && read.shape.size() != 4) {
        user->inputs[0] = node.inputs[0];
      } else {
        is_needed = true;
      }
    }
    if (!is_needed) {
      rewrite.remove(&node);
    }
  }
  rewrite.finish();
}

void remove_unused_views(Graph& graph) {
  Rewrite rewrite(graph);
  std::vector<bool> is_read(graph.values.size());
  for (const ValueId id : graph.outputs) {
    is_read[id] = true;
  }
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if ((is_one_of<View, Reshape>(node->op) || function_of<Cast>(node->op) != nullptr) &&
        !is_read[node->outputs[0]]) {
      rewrite.remove(&*node);
      // The value keeps its place in the padded one, so that `selftest` can still read it.
      if (const auto* view = std::get_if<View>(&node->op);
          view != nullptr && graph.shape(node->inputs[0]).size() < 4) {
        Value& unread = graph.values[node->outputs[0]];
        unread.base = node->inputs[0];
        unread.strides = view->strides;
        unread.first = view->offset;
      }
      continue;
    }
    for (const ValueId id : node->inputs) {
      is_read[id] = true;
    }
  }
  rewrite.finish();
}

PaddedRows PaddedRows::of(const TensorType& x) {
  if (x.is_dense(x.format())) {
    return {};
  }
  size_t row_axis = x.shape.size() - 2;
  while (x.shape[row_axis] == 1) {  // such an axis has no meaningful stride
    --row_axis;
  }
  return {x.shape.back(), x.strides[row_axis]};
}

}  // namespace lockstep::cuda
