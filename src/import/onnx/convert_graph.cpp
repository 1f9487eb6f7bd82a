// The walk over an ONNX graph: each needed node goes to its converter.

#include <algorithm>

#include "import/onnx/node_context.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::importing {
namespace {

// A later opset may change what an op means.
constexpr int64_t first_opset = 13;
constexpr int64_t last_opset = 29;

bool is_needed(const OnnxNode& node, const std::set<std::string>& needed) {
  return std::ranges::any_of(node.outputs, [&](const auto& name) { return needed.contains(name); });
}

class GraphConverter {
 public:
  GraphConverter(NodeContext& ctx, const OnnxGraph& graph) : ctx_(ctx), graph_(graph) {}

  void convert(const OnnxNode& node) {
    const Dependencies depends_on = dependencies_of(node);
    ctx_.node = &node;
    ctx_.builder.layer = depends_on.module.empty() ? node.name : depends_on.module;
    ctx_.builder.graph.keeps_fp32 = depends_on.loss;
    std::vector<Proxy> outputs = results(node);
    ctx_.builder.graph.keeps_fp32 = false;

    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (!ctx_.wants(i)) {
        continue;
      }
      if (i >= outputs.size() || !(outputs[i].defined() || outputs[i].sequence)) {
        refuse("its output {} is not supported", i + 1);
      }
      Proxy& output = ctx_.tensors[node.outputs[i]] = outputs[i];
      output.depends_on = output.constant ? Dependencies{} : depends_on;
      if (output.depends_on.samples) {
        check_fixed_rows(node, output);
        output.depends_on.module.clear();
      }
      const bool is_prediction = graph_.inputs.size() == 2 && graph_.outputs.size() > 1 &&
                                 node.outputs[i] == graph_.outputs[1].name;
      output.depends_on.loss = output.depends_on.loss || is_prediction;
    }
    if (depends_on.samples && !depends_on.module.empty() && outputs[0].base != no_value) {
      record_stats(depends_on.module, outputs[0].base);
    }
  }

 private:
  Dependencies dependencies_of(const OnnxNode& node) const {
    Dependencies depends_on;
    // The second input of CastLike only lends its type.
    const size_t sources = node.op == "CastLike" ? 1 : node.inputs.size();
    for (size_t i = 0; i < sources; ++i) {
      if (NodeContext::has(node, i)) {
        const Dependencies& own = ctx_.tensors.at(node.inputs[i]).depends_on;
        depends_on.samples = depends_on.samples || own.samples;
        depends_on.weights = depends_on.weights || own.weights;
        depends_on.loss = depends_on.loss || own.loss;
        depends_on.module = depends_on.module.empty() ? own.module : depends_on.module;
      }
    }
    return depends_on;
  }

  std::vector<Proxy> results(const OnnxNode& node) {
    if (&node == ctx_.skipped) {
      return {ctx_.input(0)};
    }
    // Each layer of a transformer builds the same large mask, which is folded only once.
    for (const auto& [earlier, result] : large_constants_) {
      if (computes_same(*earlier, node)) {
        return {result};
      }
    }
    ctx_.more_outputs.clear();
    Proxy first = converters().at(node.op).convert(ctx_);
    first.producer = first.producer == nullptr ? &node : first.producer;
    if (std::optional<Proxy> faster =
            first.base == no_value ? std::nullopt : fuse_pattern(ctx_, first)) {
      faster->producer = first.producer;
      first = *faster;
    }
    const bool is_large =
        first.constant && first.constant->size() > 4096 && node.outputs.size() == 1;
    if (is_large && large_constants_.size() < 64) {
      large_constants_.emplace_back(&node, first);
    }
    ctx_.more_outputs.insert(ctx_.more_outputs.begin(), first);
    return ctx_.more_outputs;
  }

  bool computes_same(const OnnxNode& a, const OnnxNode& b) const {
    const auto same = [&](const std::string& x, const std::string& y) {
      return x == y ||
             (!x.empty() && !y.empty() && is_same(ctx_.tensors.at(x), ctx_.tensors.at(y)));
    };
    return a.op == b.op && b.outputs.size() == 1 && a.attributes == b.attributes &&
           std::ranges::equal(a.inputs, b.inputs, same);
  }

  // A graph with a fixed batch is valid for another size only while the samples stay on axis 0. Two
  // grain sizes are built, so a first extent that matches by chance in one fails in the other.
  void check_fixed_rows(const OnnxNode& node, const Proxy& x) const {
    if (ctx_.fixed_rows == 0 || !x.defined()) {
      return;
    }
    const auto has_same_rows = [&](const std::string& name) {
      const Proxy input = name.empty() ? Proxy() : ctx_.tensors.at(name);
      return input.depends_on.samples && (input.sequence || input.shape[0] == x.shape[0]);
    };
    const bool regroups = node.op == "Reshape" || node.op == "Flatten";
    if (x.rank() == 0 || x.shape[0] % ctx_.rows != 0 ||
        !(regroups || std::ranges::any_of(node.inputs, has_same_rows))) {
      refuse("it moves the samples off the first axis");
    }
  }

  // A module is monitored once, after its last node: the bias, where that has a node of its own.
  void record_stats(const std::string& module, ValueId output) {
    Net* net = ctx_.net;
    const bool records_itself = ctx_.node->op == "BatchNormalization" && ctx_.has(3) &&
                                ctx_.statistics.contains(ctx_.node->inputs[3]);
    if (net == nullptr || records_itself) {
      return;
    }
    net->traits.head = module + ".";
    const auto was_recorded = [&](const std::string& name) {
      return !name.empty() && ctx_.tensors.at(name).base == last_recorded_;
    };
    std::vector<std::string>& names = net->traits.monitored_layers;
    if (!names.empty() && names.back() == stats_name(module) &&
        std::ranges::any_of(ctx_.node->inputs, was_recorded)) {
      names.pop_back();
      net->stats.pop_back();
    } else {
      ++uses_[module];
    }
    net->record_stats(stats_name(module), {net->cast(output, DType::f32)});
    last_recorded_ = output;
  }

  std::string stats_name(const std::string& module) {
    return uses_[module] == 1 ? module : fmt::format("{}@{}", module, uses_[module]);
  }

  NodeContext& ctx_;
  const OnnxGraph& graph_;
  std::vector<std::pair<const OnnxNode*, Proxy>> large_constants_;
  std::map<std::string, int> uses_;
  ValueId last_recorded_ = no_value;
};

}  // namespace

std::set<std::string> needed_for(const OnnxGraph& graph, const std::vector<std::string>& outputs) {
  std::set<std::string> needed(outputs.begin(), outputs.end());
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (is_needed(*node, needed)) {
      needed.insert(node->inputs.begin(), node->inputs.end());
      needed.erase("");
    }
  }
  return needed;
}

void require_support(const OnnxGraph& graph, const std::vector<std::string>& outputs,
                     const std::string& origin) {
  if (graph.opset < first_opset || graph.opset > last_opset) {
    refuse("{} has opset {}; export it with an opset_version from {} to {}", origin, graph.opset,
           first_opset, last_opset);
  }
  // The branches of an op such as If may use any value, so then all nodes count.
  const std::set<std::string> needed = needed_for(graph, outputs);
  const bool branches = std::ranges::any_of(graph.nodes, [&](const OnnxNode& node) {
    return (node.op == "If" || node.op == "Loop" || node.op == "Scan") && is_needed(node, needed);
  });
  std::map<std::string, std::vector<std::string>> missing;
  for (const OnnxNode& node : graph.nodes) {
    if (!converters().contains(node.op) && (branches || is_needed(node, needed))) {
      missing[node.op].push_back(node.name);
    }
  }
  std::string lines;
  for (const auto& [op, nodes] : missing) {
    lines += fmt::format("\n  {}: {}", valid_utf8(op), join(nodes, ", "));
  }
  if (!lines.empty()) {
    refuse("{} has {} that lockstep cannot run; docs/onnx.md lists those that it can. By node:{}",
           origin, counted(std::ssize(missing), "op"), lines);
  }
}

std::vector<Proxy> convert(NodeContext& ctx, const OnnxGraph& graph, const std::string& origin,
                           const std::vector<std::string>& outputs,
                           const std::function<Proxy(const std::string&)>& initializer) {
  ctx.needed = needed_for(graph, outputs);
  const auto fetch = [&](const std::string& name) {
    if (!name.empty() && !ctx.tensors.contains(name)) {
      ctx.tensors[name] = initializer(name);
    }
  };
  GraphConverter converter(ctx, graph);
  for (const OnnxNode& node : graph.nodes) {
    if (!is_needed(node, ctx.needed)) {
      continue;
    }
    std::ranges::for_each(node.inputs, fetch);
    try {
      converter.convert(node);
    } catch (const Error& error) {
      const std::string hint = fmt::format(
          ". The file fixes the batch size at {}, which may be the cause: export it with a dynamic "
          "first axis, as lockstep_onnx.export() does",
          ctx.fixed_rows);
      refuse("cannot run node {} ({}) of {}: {}{}", node.name, node.op, origin, error.what(),
             ctx.fixed_rows > 0 ? hint : "");
    }
  }
  std::vector<Proxy> results;
  for (const std::string& name : outputs) {
    fetch(name);
    results.push_back(ctx.tensors[name]);
    if (!results.back().defined()) {
      refuse("the output {} of {} is a sequence, not a tensor", name, origin);
    }
  }
  return results;
}

Proxy constant_of(const OnnxFile& file, const std::string& name) {
  OnnxArray array = file.array(name);
  return make_constant(array.dtype, array.shape, std::move(array.values));
}

}  // namespace lockstep::importing
