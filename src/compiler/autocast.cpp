// Mixed precision. The operands of matrix products are rounded to 16 bits and so are their results,
// which then stay 16-bit through norms, activations and copies. Sums, losses, statistics and the
// gradients of weights are fp32, and so is whatever is added to an fp32 value of full size.

#include <algorithm>
#include <map>
#include <utility>

#include "lockstep/compiler/passes.hpp"

namespace lockstep {
namespace {

bool contains(const std::vector<int>& list, size_t index) {
  return std::ranges::count(list, static_cast<int>(index)) > 0;
}

// What the choice of a value's precision depends on.
struct Usage {
  bool only_products_read = true;
  bool is_weight_gradient = false;  // or a term of one
  bool is_mask = false;
  // A Boolean counts as half where a float in its place would be, so that masking a value by a
  // comparison of half-precision values does not promote it.
  bool is_half = false;
};

class Autocaster {
 public:
  explicit Autocaster(Graph& graph) : graph_(graph), usage_(graph.values.size()) {
    for (const Node& node : graph.nodes) {
      const Autocast own = graph.facts(node).autocast;
      rules_.push_back(node.keeps_fp32 && own.rule == Autocast::half ? Autocast{Autocast::fp32}
                                                                     : own);
    }
    for (size_t id = 0; id < usage_.size(); ++id) {
      usage_[id].is_half = is_half(graph.values[id].dtype);
    }
    trace_uses();
  }

  void run() {
    const DType half = graph_.autocast_dtype;
    auto rule = rules_.begin();
    for (Node& node : std::exchange(graph_.nodes, {})) {
      const Autocast& autocast = *rule++;
      for (const int i : autocast.rule == Autocast::half ? autocast.inputs : std::vector<int>()) {
        node.inputs[i] = cast(node.inputs[i], half, node.layer);
      }
      const bool rounds = !node.outputs.empty() && gives_half(node, autocast);
      for (size_t i = 0; rounds && i < node.outputs.size(); ++i) {
        DType& dtype = graph_.values[node.outputs[i]].dtype;
        if (contains(autocast.outputs, i) && !is_integer(dtype)) {
          usage_[node.outputs[i]].is_half = true;
          dtype = is_float(dtype) ? half : dtype;
        }
      }
      graph_.nodes.push_back(std::move(node));
    }
    for (ValueId& output : graph_.outputs) {
      output = is_half(graph_.values[output].dtype) ? cast(output, DType::f32, "output") : output;
    }
  }

 private:
  // From the last node to the first, because both properties pass from a result to its inputs.
  void trace_uses() {
    for (const ValueId id : graph_.outputs) {
      usage_[id].only_products_read = false;
    }
    for (int64_t at = std::ssize(rules_) - 1; at >= 0; --at) {
      const Node& node = graph_.nodes[at];
      const Autocast::Rule rule = rules_[at].rule;
      const Usage result = node.outputs.empty() ? Usage() : usage_[node.outputs[0]];
      if (rule == Autocast::mask) {
        usage_[node.outputs[0]].is_mask = true;
      }
      const bool feeds_gradient =
          is_one_of<AddGradient>(node.op) ||
          (result.is_weight_gradient && is_one_of<Reshape, View, ViewGrad, Elementwise>(node.op));
      for (size_t i = 0; i < node.inputs.size() && rule != Autocast::observe; ++i) {
        Usage& input = usage_[node.inputs[i]];
        input.only_products_read &= rule == Autocast::alias
                                        ? result.only_products_read
                                        : rule == Autocast::half && contains(rules_[at].inputs, i);
        input.is_weight_gradient |= feeds_gradient;
      }
    }
  }

  bool gives_half(const Node& node, const Autocast& autocast) const {
    const auto is_half = [&](ValueId id) { return usage_[id].is_half; };
    const Usage& result = usage_[node.outputs[0]];
    if (autocast.rule == Autocast::alias) {
      return is_half(node.inputs[0]);
    }
    if (node.keeps_fp32 || result.is_weight_gradient) {
      return false;
    }
    // A value that only products read is rounded as it is written, which saves a Cast.
    switch (autocast.rule) {
      case Autocast::half:
        return true;
      case Autocast::follow:
        return is_half(node.inputs[autocast.inputs[0]]);
      case Autocast::promote:
        return result.only_products_read || promotes_to_half(node);
      case Autocast::widest:
        return result.only_products_read || std::ranges::all_of(node.inputs, is_half);
      case Autocast::fp32_before_product:
        return result.only_products_read;
      default:
        return false;
    }
  }

  // A bias or a dropout mask leaves the result half. A square does not: it overflows fp16 early.
  bool promotes_to_half(const Node& node) const {
    const auto is_half = [&](ValueId id) { return usage_[id].is_half; };
    const auto widens = [&](ValueId id) {
      return !is_half(id) && !usage_[id].is_mask &&
             graph_.values[id].size() == graph_.values[node.outputs[0]].size();
    };
    const bool is_square =
        function_of<Multiply>(node.op) != nullptr && node.inputs[0] == node.inputs[1];
    return !is_square && std::ranges::any_of(node.inputs, is_half) &&
           std::ranges::none_of(node.inputs, widens);
  }

  ValueId cast(ValueId id, DType dtype, const std::string& layer) {
    if (graph_.values[id].dtype == dtype) {
      return id;
    }
    if (!casts_.contains(id)) {
      casts_[id] = graph_.apply(Elementwise{Cast{dtype}}, {id}, layer);
    }
    return casts_[id];
  }

  Graph& graph_;
  std::vector<Autocast> rules_;       // by node
  std::vector<Usage> usage_;          // by value; the Casts that this pass adds have none
  std::map<ValueId, ValueId> casts_;  // the same value in the other precision
};

}  // namespace

void autocast(Graph& graph) {
  if (graph.autocast_dtype != DType::f32) {
    Autocaster(graph).run();
  }
}

}  // namespace lockstep
