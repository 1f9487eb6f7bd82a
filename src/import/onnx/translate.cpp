// The walk over an ONNX graph: each needed node goes to its rule.

#include <algorithm>

#include "import/onnx/call.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"
#include "lockstep/nn/net.hpp"

namespace lockstep::importing {
namespace {

// A later opset may change what an op means.
constexpr int64_t first_opset = 13;
constexpr int64_t last_opset = 29;

bool is_needed(const OnnxNode& node, const std::set<std::string>& needed) {
  return std::ranges::any_of(node.outputs, [&](const auto& name) { return needed.contains(name); });
}

class Translator {
 public:
  Translator(Call& call, const OnnxGraph& graph) : call_(call), graph_(graph) {}

  void translate(const OnnxNode& node) {
    const Lineage lineage = lineage_of(node);
    call_.node = &node;
    call_.builder.layer = lineage.module.empty() ? node.name : lineage.module;
    call_.builder.graph.keeps_fp32 = lineage.loss;
    std::vector<Term> outputs = results(node);
    call_.builder.graph.keeps_fp32 = false;

    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (!call_.wants(i)) {
        continue;
      }
      if (i >= outputs.size() || !(outputs[i].given() || outputs[i].sequence)) {
        refuse("its output {} is not supported", i + 1);
      }
      Term& output = call_.terms[node.outputs[i]] = outputs[i];
      output.lineage = output.known ? Lineage{} : lineage;
      if (output.lineage.samples) {
        check_fixed_rows(node, output);
        output.lineage.module.clear();
      }
      const bool is_prediction = graph_.inputs.size() == 2 && graph_.outputs.size() > 1 &&
                                 node.outputs[i] == graph_.outputs[1].name;
      output.lineage.loss = output.lineage.loss || is_prediction;
    }
    if (lineage.samples && !lineage.module.empty() && outputs[0].base != no_value) {
      record_stats(lineage.module, outputs[0].base);
    }
  }

 private:
  Lineage lineage_of(const OnnxNode& node) const {
    Lineage lineage;
    // The second input of CastLike only lends its type.
    const size_t sources = node.op == "CastLike" ? 1 : node.inputs.size();
    for (size_t i = 0; i < sources; ++i) {
      if (Call::has(node, i)) {
        const Lineage& own = call_.terms.at(node.inputs[i]).lineage;
        lineage.samples = lineage.samples || own.samples;
        lineage.weights = lineage.weights || own.weights;
        lineage.loss = lineage.loss || own.loss;
        lineage.module = lineage.module.empty() ? own.module : lineage.module;
      }
    }
    return lineage;
  }

  std::vector<Term> results(const OnnxNode& node) {
    // Each layer of a transformer builds the same large mask, which is folded only once.
    for (const auto& [earlier, result] : large_constants_) {
      if (is_same_call(*earlier, node)) {
        return {result};
      }
    }
    call_.more_outputs.clear();
    Term first = rules().by_op.at(node.op).translate(call_);
    first.maker = first.maker == nullptr ? &node : first.maker;
    if (std::optional<Term> faster =
            first.base == no_value ? std::nullopt : recognised(call_, first)) {
      faster->maker = first.maker;
      first = *faster;
    }
    const bool is_large = first.known && first.known->size() > 4096 && node.outputs.size() == 1;
    if (is_large && large_constants_.size() < 64) {
      large_constants_.emplace_back(&node, first);
    }
    call_.more_outputs.insert(call_.more_outputs.begin(), first);
    return call_.more_outputs;
  }

  bool is_same_call(const OnnxNode& a, const OnnxNode& b) const {
    const auto same = [&](const std::string& x, const std::string& y) {
      return x == y || (!x.empty() && !y.empty() && is_same(call_.terms.at(x), call_.terms.at(y)));
    };
    return a.op == b.op && b.outputs.size() == 1 && a.attributes == b.attributes &&
           std::ranges::equal(a.inputs, b.inputs, same);
  }

  // Such a graph means the same for another batch size only while the samples stay outermost. A
  // node that keeps the first extent for grains of 2 and of 3, which are both built, keeps them so.
  void check_fixed_rows(const OnnxNode& node, const Term& x) const {
    if (call_.fixed_rows == 0 || !x.given()) {
      return;
    }
    const auto has_same_rows = [&](const std::string& name) {
      const Term input = name.empty() ? Term() : call_.terms.at(name);
      return input.lineage.samples && (input.sequence || input.shape[0] == x.shape[0]);
    };
    const bool regroups = node.op == "Reshape" || node.op == "Flatten";
    if (x.rank() == 0 || x.shape[0] % call_.rows != 0 ||
        !(regroups || std::ranges::any_of(node.inputs, has_same_rows))) {
      refuse("it moves the samples off the first axis");
    }
  }

  // A module gets one tap, after its last node: the bias, where that has a node of its own.
  void record_stats(const std::string& module, ValueId output) {
    Net* net = call_.net;
    const bool taps_itself = call_.node->op == "BatchNormalization" && call_.has(3) &&
                             call_.statistics.contains(call_.node->inputs[3]);
    if (net == nullptr || taps_itself) {
      return;
    }
    net->traits.head = module + ".";
    const auto was_tapped = [&](const std::string& name) {
      return !name.empty() && call_.terms.at(name).base == last_tapped_;
    };
    std::vector<std::string>& names = net->traits.monitored_layers;
    if (!names.empty() && names.back() == tap_name(module) &&
        std::ranges::any_of(call_.node->inputs, was_tapped)) {
      names.pop_back();
      net->stats.pop_back();
    } else {
      ++uses_[module];
    }
    net->record_stats(tap_name(module), {output});
    last_tapped_ = output;
  }

  std::string tap_name(const std::string& module) {
    return uses_[module] == 1 ? module : fmt::format("{}@{}", module, uses_[module]);
  }

  Call& call_;
  const OnnxGraph& graph_;
  std::vector<std::pair<const OnnxNode*, Term>> large_constants_;
  std::map<std::string, int> uses_;
  ValueId last_tapped_ = no_value;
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
    if (!rules().by_op.contains(node.op) && (branches || is_needed(node, needed))) {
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

std::vector<Term> translate(Call& call, const OnnxGraph& graph, const std::string& origin,
                            const std::vector<std::string>& outputs,
                            const std::function<Term(const std::string&)>& initializer) {
  call.needed = needed_for(graph, outputs);
  const auto fetch = [&](const std::string& name) {
    if (!name.empty() && !call.terms.contains(name)) {
      call.terms[name] = initializer(name);
    }
  };
  Translator translator(call, graph);
  for (const OnnxNode& node : graph.nodes) {
    if (!is_needed(node, call.needed)) {
      continue;
    }
    std::ranges::for_each(node.inputs, fetch);
    try {
      translator.translate(node);
    } catch (const Error& error) {
      const std::string hint = fmt::format(
          ". The file fixes the batch size at {}, which may be the cause: export it with a dynamic "
          "first axis, as lockstep_onnx.export() does",
          call.fixed_rows);
      refuse("cannot run node {} ({}) of {}: {}{}", node.name, node.op, origin, error.what(),
             call.fixed_rows > 0 ? hint : "");
    }
  }
  std::vector<Term> results;
  for (const std::string& name : outputs) {
    fetch(name);
    results.push_back(call.terms[name]);
    if (!results.back().given()) {
      refuse("the output {} of {} is a sequence, not a tensor", name, origin);
    }
  }
  return results;
}

Term constant_of(const OnnxFile& file, const std::string& name) {
  OnnxArray array = file.array(name);
  return known(array.kind, array.shape, std::move(array.values));
}

void drop_idle_nodes(Graph& graph, const std::vector<ValueId>& results) {
  std::vector<bool> is_used(graph.values.size());
  for (const ValueId id : results) {
    is_used[id] = true;
  }
  std::vector<Node> kept;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (node->outputs.empty() ||
        std::ranges::any_of(node->outputs, [&](ValueId id) { return bool(is_used[id]); })) {
      for (const ValueId id : node->inputs) {
        is_used[id] = true;
      }
      kept.push_back(std::move(*node));
    }
  }
  std::ranges::reverse(kept);
  graph.nodes = std::move(kept);
}

}  // namespace lockstep::importing
